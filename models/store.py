"""The cache of built models.

Beside each model lies a receipt: what the model was built from, and its checksum. A model is
reused only while both still hold, so a changed source, a damaged file and a build that was cut
short all end in a rebuild.
"""

import hashlib
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

import filelock
import onnx

from wgpu_ep.cache import cache_directory
from wgpu_ep.errors import WgpuEpError

Progress = Callable[[str], None]


def silent(message: str) -> None:
    """The progress callback that shows nothing."""


def checksum(path: Path) -> str:
    """A CRC, which finds damage at several times the speed of a cryptographic hash."""
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
        return f"{file.tell()}:{crc:08x}"


def cached_model(
    name: str, source: str, build: Callable[[], onnx.ModelProto], progress: Progress
) -> Path:
    """The file `name`, made by `build` unless it was already built from the same `source`."""
    path = cache_directory() / "models" / f"{name}.onnx"
    receipt = path.with_suffix(".receipt")
    origin = hashlib.sha256(_builder_code() + source.encode()).hexdigest()

    def expected_receipt() -> bytes:
        return f"{origin} {checksum(path)}\n".encode()

    def is_current() -> bool:
        try:
            return receipt.read_bytes() == expected_receipt()
        except FileNotFoundError:
            return False

    try:
        if is_current():
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            # Another process may have built it while this one waited for the lock.
            if not is_current():
                model = build()
                progress(f"Saving {path}")
                _save_atomically(model, path)
                receipt.write_bytes(expected_receipt())
    except OSError as error:
        raise WgpuEpError(
            f"cannot cache {path}: {error}. Set WGPU_EP_CACHE to use another folder"
        ) from error
    return path


def _save_atomically(model: onnx.ModelProto, path: Path) -> None:
    # The lock is held, so a fixed name is safe, and the next build clears what a killed one left.
    partial = path.with_suffix(".partial")
    try:
        partial.write_bytes(model.SerializeToString())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@cache
def _builder_code() -> bytes:
    return b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
