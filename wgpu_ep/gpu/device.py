"""An open device: its limits, its buffers and its compiled pipelines."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from wgpu_ep.dtypes import Array
from wgpu_ep.errors import DeviceError, LimitError, WgpuEpError
from wgpu_ep.gpu.adapters import MATRIX_FEATURES, Adapter, dawn_extras
from wgpu_ep.gpu.process import HeldInterrupt, refuse_after_fork
from wgpu_ep.gpu.source import numbered, render
from wgpu_ep.options import Options
from wgpu_ep.target import MatrixShape, Target
from wgpu_ep.tuning import load_tuning
from wgpu_ep.wgsl import Shader

Buffer: TypeAlias = Any

TENSOR_USAGE = "STORAGE|UNIFORM|COPY_SRC|COPY_DST"
_COMPUTE_STAGE = 4
_MOST_PIPELINES = 1024
_BINDING_TYPES = {"read": "read-only-storage", "scalar": "uniform"}
_DEFAULT_LIMITS = {
    "max-buffer-size": 256 << 20,
    "max-compute-workgroup-storage-size": Target.workgroup_bytes,
    "max-storage-buffer-binding-size": Target.binding_bytes,
    "max-storage-buffers-per-shader-stage": Target.storage_buffers,
}


class Pipeline(NamedTuple):
    handle: Any
    layout: Any


class Device:
    """Every call into the runtime is made inside `using()`."""

    def __init__(
        self, adapter: Adapter, options: Options, matrix: MatrixShape | None = None
    ) -> None:
        default_limits = options.limits == "default"
        self.adapter = adapter
        self.lost = False  # for good: its sessions move to a new device
        self.compiled = 0  # misses of the pipeline cache
        self._pipelines: OrderedDict[Shader, Pipeline] = OrderedDict()
        self._lock = threading.RLock()
        self._interrupt = HeldInterrupt()
        offered = adapter.handle.limits
        limits = {
            name: min(default, offered[name]) if default_limits else offered[name]
            for name, default in _DEFAULT_LIMITS.items()
        }
        binding = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 1 << 31)
        self.target = Target(
            software=adapter.is_software and options.tiles == "auto",
            matrix=matrix,
            matrix_forced=options.kernel != "auto",
            unchecked=matrix is not None,
            workgroup_bytes=limits["max-compute-workgroup-storage-size"],
            storage_buffers=limits["max-storage-buffers-per-shader-stage"],
            binding_bytes=1 << binding.bit_length() - 1,
        )
        # WebGPU does not say how much memory a GPU has. Of one that shares the host's, we know.
        self.memory_bytes: int | None = None
        if adapter.kind in ("software", "integrated") and sys.platform != "win32":
            self.memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if options.tiles == "auto":
            self.target = replace(self.target, tuned=load_tuning(adapter, self.kernel))
        try:
            with self._interrupt:
                self.handle = self._request(limits, default_limits)
        except Exception as error:
            raise DeviceError(f"cannot open {adapter}: {error}") from error

    def _request(self, limits: dict[str, int], default_limits: bool) -> Any:
        # Dawn needs its own lock too, because the garbage collector releases objects outside ours.
        features = ["implicit-device-synchronization"]
        features += [] if default_limits else ["timestamp-query"]
        if matrix := self.target.matrix:
            features += MATRIX_FEATURES
            features += ["shader-f16"] if matrix.element == "f16" else []
            features += ["subgroup-size-control"] if matrix.pinned else []
        handle = self.adapter.handle
        request = {
            "required_features": [feature for feature in features if feature in handle.features],
            # wgpu takes an unlisted limit from the adapter, where WebGPU takes the default.
            "required_limits": limits
            | {
                "max-compute-invocations-per-workgroup": 256,
                "max-uniform-buffers-per-shader-stage": Target.uniform_buffers,
            },
        }
        if not self.target.unchecked:
            return handle.request_device_sync(**request)
        # With its checks on, Dawn's matrix path is no faster than dp4a.
        toggles = ["disable_robustness", "disable_workgroup_init"]
        return dawn_extras().request_device_sync(handle, **request, enable_toggles=toggles)

    @property
    def kernel(self) -> str:
        """The projection kernel, as the option `kernel` spells it."""
        matrix = self.target.matrix
        return "dp4a" if matrix is None else "matrix" if matrix.element == "i8" else "matrix-float"

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        """Hold the device, and turn the runtime's exceptions into ours."""
        refuse_after_fork()
        with self._lock, self._interrupt:
            try:
                yield
            except Exception as error:
                if isinstance(error, WgpuEpError) and not isinstance(error, DeviceError):
                    raise
                # A memoryview that stays alive in one of Dawn's frames crashes the collector.
                traceback.clear_frames(error.__traceback__)
                self._check_alive()
                if isinstance(error, DeviceError):
                    raise
                if isinstance(error, MemoryError):
                    raise LimitError(f"the host is out of memory: {error}") from error
                raise DeviceError(f"{self.adapter} failed: {error}") from error

    def _check_alive(self) -> None:
        try:
            self.flush()
        except Exception as error:
            self.lost = True
            raise DeviceError(f"{self.adapter} was lost; the next run opens it again") from error

    def require_room(self, size: int) -> None:
        """Shared memory is committed at its first use, when a lack of it ends the process."""
        if self.memory_bytes is not None and size > self.memory_bytes:
            raise LimitError(
                f"the weights, activations and outputs take {size >> 20} MiB at these sizes, but "
                f"{self.adapter} has at most the machine's {self.memory_bytes >> 20} MiB"
            )

    def buffer(self, size: int, usage: str = TENSOR_USAGE) -> Buffer:
        """Sizes are rounded up, so that a shader may touch the last vec4 whole."""
        return self.handle.create_buffer(size=max(size + -size % 16, 16), usage=usage)

    def write(self, buffers: Sequence[Buffer], data: Array) -> None:
        """Fill the parts of one tensor with bytes."""
        limit = self.target.binding_bytes
        for buffer, start in zip(buffers, range(0, data.size, limit), strict=False):
            self.handle.queue.write_buffer(buffer, 0, data[start : start + limit])

    def flush(self) -> None:
        """Without a submit, the runtimes keep the staging memory of every write."""
        # On a lost device wgpu aborts the process in `submit`, but raises in `finish`.
        self.handle.queue.submit([self.handle.create_command_encoder().finish()])

    def if_idle(self, action: Callable[[], None]) -> None:
        """For finalizers, which can start anywhere and so must neither wait nor cut into a run."""
        if self._lock.acquire(blocking=False):
            try:
                if self._interrupt.depth == 0:
                    action()
            finally:
                self._lock.release()

    def pipeline(self, shader: Shader) -> Pipeline:
        if shader not in self._pipelines:
            self._interrupt.deliver()
            self._pipelines[shader] = self._compile(shader)
            self.compiled += 1
            if len(self._pipelines) > _MOST_PIPELINES:
                self._pipelines.popitem(last=False)
        self._pipelines.move_to_end(shader)
        return self._pipelines[shader]

    def _compile(self, shader: Shader) -> Pipeline:
        types = ["uniform"]
        for binding in shader.bindings:
            types += [_BINDING_TYPES.get(binding.access, "storage")] * binding.parts
        entries = [
            {"binding": number, "visibility": _COMPUTE_STAGE, "buffer": {"type": kind}}
            for number, kind in enumerate(types)
        ]
        layout = self.handle.create_bind_group_layout(entries=entries)
        source = render(shader, self.target)
        try:
            module = self.handle.create_shader_module(code=source)
            handle = self.handle.create_compute_pipeline(
                layout=self.handle.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": module, "entry_point": "main"},
            )
        except Exception as error:
            failure = DeviceError(f"{self.adapter} refused the shader {shader.template}: {error}")
            failure.add_note(numbered(source))
            raise failure from error
        return Pipeline(handle, layout)
