"""A software GPU for Linux machines without a usable one: Mesa's lavapipe, in a private folder."""

import asyncio
import ctypes
import functools
import os
import sys
from pathlib import Path

from wgpu_ep.cache import cache_directory
from wgpu_ep.errors import DeviceError

_PACKAGES = ("mesa-lavapipe>=26", "libvulkan-loader")


def _prefix() -> Path:
    return cache_directory() / "software-gpu"


def _installed_driver() -> Path | None:
    # The marker is written last, so an interrupted download does not count.
    if not (_prefix() / "complete").exists() or not (_prefix() / "lib/libvulkan.so.1").exists():
        return None
    return next(_prefix().glob("share/vulkan/icd.d/lvp_icd*.json"), None)


def is_installed() -> bool:
    return _installed_driver() is not None


def install(show_progress: bool = False) -> None:
    """Download the driver from conda-forge (about 320 MB on disk). Needs no root."""
    if sys.platform != "linux":
        raise DeviceError("the software GPU can only be installed on Linux")
    import shutil

    import filelock
    import rattler

    async def download() -> None:
        system = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], _PACKAGES, virtual_packages=system)
        await rattler.install(records, _prefix(), show_progress=show_progress)

    try:
        _prefix().parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(_prefix().with_suffix(".lock")):
            if not is_installed():
                shutil.rmtree(_prefix(), ignore_errors=True)
                asyncio.run(download())
                (_prefix() / "complete").touch()
    except Exception as error:
        raise DeviceError(f"cannot install the software GPU in {_prefix()}: {error}") from error


@functools.cache
def activate() -> None:
    """Offer the driver beside the system's. A runtime only notices before its first request."""
    # Otherwise Mesa's device-select layer complains on stderr wherever there is no display.
    os.environ.setdefault("NODEVICE_SELECT", "1")
    if (driver := _installed_driver()) is None:
        return
    try:
        # The system's loader may be missing, or too old for VK_ADD_DRIVER_FILES.
        ctypes.CDLL(str(_prefix() / "lib/libvulkan.so.1"), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise DeviceError(f"the software GPU is damaged; delete {_prefix()} ({error})") from error
    added = os.environ.get("VK_ADD_DRIVER_FILES", "").split(os.pathsep)
    drivers = dict.fromkeys(filter(None, (*added, str(driver))))
    os.environ["VK_ADD_DRIVER_FILES"] = os.pathsep.join(drivers)
