"""The only calls that go beneath the runtimes' Python wrappers, to the C API of webgpu.h.

They rely on the private `_ffi` modules and `_internal` handles, which is why both runtimes are
pinned.
"""

import functools
import importlib
from collections.abc import Iterable, Sequence
from typing import Any

from wgpu_ep.gpu.adapters import Runtime
from wgpu_ep.gpu.device import Device, Pipeline

_MODULES = {"wgpu": "wgpu.backends.wgpu_native._ffi", "dawn": "wgpudawn.backends.dawn._ffi"}


@functools.cache
def _bindings(runtime: Runtime) -> Any:
    return importlib.import_module(_MODULES[runtime])


def record_dispatches(
    device: Device, compute: Any, dispatches: Iterable[tuple[Pipeline, Any, Sequence[int]]]
) -> None:
    """Record (pipeline, bind group, grid) triples into a compute pass.

    wgpu's wrappers cost several times the calls themselves, to catch errors that WebGPU reports
    only when the encoder is finished.
    """
    bindings = _bindings(device.adapter.runtime)
    set_pipeline = bindings.lib.wgpuComputePassEncoderSetPipeline
    set_bind_group = bindings.lib.wgpuComputePassEncoderSetBindGroup
    dispatch = bindings.lib.wgpuComputePassEncoderDispatchWorkgroups
    handle, no_offsets, current = compute._internal, bindings.ffi.NULL, None
    for pipeline, group, (across, down) in dispatches:
        if not across:  # besides being empty, it may bind one cache both ways
            continue
        if pipeline is not current:
            set_pipeline(handle, pipeline.handle._internal)
            current = pipeline
        set_bind_group(handle, 0, group._internal, 0, no_offsets)
        dispatch(handle, across, down, 1)


def seconds_per_tick(device: Device) -> float:
    """Dawn converts to nanoseconds. wgpu gives the GPU's own ticks, and wraps no call for their
    length, which is 1 ns on NVIDIA but tens of them on AMD and Intel."""
    if device.adapter.runtime == "dawn":
        return 1e-9
    period = _bindings("wgpu").lib.wgpuQueueGetTimestampPeriod(device.handle.queue._internal)
    return 1e-9 * float(period)
