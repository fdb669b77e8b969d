"""The tiles that `wgpu-ep tune` measured as fastest, by adapter, driver, kernel and version."""

import hashlib
import importlib.metadata
import json
from collections.abc import Mapping
from pathlib import Path

from wgpu_ep.cache import cache_directory
from wgpu_ep.gpu.adapters import Adapter


def tuning_file(adapter: Adapter, kernel: str) -> Path:
    identity = str(adapter), adapter.driver, kernel, importlib.metadata.version("wgpu-ep")
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    return cache_directory() / "tuning" / f"{digest}.json"


def load_tuning(adapter: Adapter, kernel: str) -> dict[str, str]:
    """Nothing if the file is missing or damaged: the defaults are good without it."""
    try:
        return dict(json.loads(tuning_file(adapter, kernel).read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}


def save_tuning(adapter: Adapter, kernel: str, tiles: Mapping[str, str]) -> Path:
    """Replace what is saved. A reader that meets half a file takes the defaults."""
    path = tuning_file(adapter, kernel)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(dict(tiles), indent=2), encoding="utf-8")
    return path
