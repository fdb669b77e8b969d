"""Chooses the adapter, the runtime and the projection kernel. Sessions share an open device."""

import contextlib
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import replace

from wgpu_ep.errors import DeviceError, WgpuEpError
from wgpu_ep.gpu import software
from wgpu_ep.gpu.adapters import Adapter, is_installed, list_adapters
from wgpu_ep.gpu.device import Device
from wgpu_ep.gpu.process import refuse_after_fork
from wgpu_ep.options import Options
from wgpu_ep.probe import probe_matrix_kernel

SLOW_NOTICE = "This is a software GPU: results are the same, but it is far slower than hardware."

_open_devices: dict[Options, Device] = {}
_lock = threading.Lock()


def open_device(options: Options) -> Device:
    key = replace(options, fusion="on")
    refuse_after_fork()
    with _lock:
        if key not in _open_devices or _open_devices[key].lost:
            _open_devices[key] = _open(options)
        return _open_devices[key]


def provide_adapter(announce: Callable[[str], None]) -> None:
    """Install the software GPU if this Linux machine has no usable adapter."""
    if sys.platform != "linux" or software.is_installed():
        return
    # In another process, because a runtime looks for drivers only once.
    look = "from wgpu_ep.devices import choose_adapter; choose_adapter('auto')"
    if subprocess.run([sys.executable, "-c", look], capture_output=True).returncode:
        announce("No usable GPU found. Installing a software one (Mesa lavapipe, 320 MB), once.")
        software.install()


def choose_adapter(wanted: str) -> Adapter:
    adapters = list_adapters()
    if wanted.isdecimal():
        matches = adapters[int(wanted) : int(wanted) + 1]
    else:
        matches = [a for a in adapters if wanted == "auto" or wanted.lower() in str(a).lower()]
    if matches and matches[0].problem is None:
        return matches[0]
    found = "".join(
        f"\n  {number}: {adapter}" + (f": {adapter.problem}" if adapter.problem else "")
        for number, adapter in enumerate(adapters)
    )
    if wanted != "auto" and adapters:
        raise DeviceError(f"no usable adapter matches {wanted!r}. Found:{found}")
    raise DeviceError(
        "no usable GPU was found. Install your GPU's Vulkan, Metal or Direct3D 12 driver, or on "
        f"Linux run `wgpu-ep devices --install-software` for a slow software one.{found}"
    )


def on_dawn(adapter: Adapter) -> Adapter:
    """The same GPU as Dawn sees it. Identical cards are taken in order."""
    others = list_adapters("dawn")
    alike = [other for other in others if other.name == adapter.name]
    alike = alike or [other for other in others if other.hardware_id == adapter.hardware_id]
    twins = [other for other in alike if other.backend == alike[0].backend]
    if adapter.twin >= len(twins) or twins[adapter.twin].problem:
        raise DeviceError(f"the dawn runtime cannot use {adapter.name}")
    return twins[adapter.twin]


def _open(options: Options) -> Device:
    adapter = choose_adapter(options.adapter)
    if options.kernel.startswith("matrix"):
        if options.runtime == "wgpu":
            raise DeviceError(f"kernel {options.kernel} needs the dawn runtime, not wgpu")
        return _open_matrix(adapter, options)
    wants_matrix = (
        options.kernel == "auto" and options.runtime != "wgpu" and options.limits != "default"
    )
    # A software GPU emulates matrix tiles, more slowly than it does dp4a.
    if wants_matrix and not adapter.is_software and is_installed("dawn"):
        with contextlib.suppress(WgpuEpError):
            return _open_matrix(adapter, options)
    chosen = on_dawn(adapter) if options.runtime == "dawn" else adapter
    return Device(chosen, options)


def _open_matrix(adapter: Adapter, options: Options) -> Device:
    chosen = on_dawn(adapter)
    floats_only = options.kernel == "matrix-float"
    shapes = [each for each in chosen.matrix_shapes if each.element != "i8" or not floats_only]
    if not shapes:
        raise DeviceError(f"kernel {options.kernel} is unavailable: {chosen} has no such tiles")
    device = Device(chosen, options, shapes[0])
    probe_matrix_kernel(device)
    return device
