"""Finds adapters on the two runtimes: `wgpu`, and `dawn` (package wgpudawn) for matrix tiles."""

import contextlib
import functools
import importlib
import importlib.util
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from wgpu_ep.errors import DeviceError
from wgpu_ep.gpu import software
from wgpu_ep.gpu.process import guard_against_fork, refuse_after_fork
from wgpu_ep.target import MatrixShape

Runtime: TypeAlias = Literal["wgpu", "dawn"]

MATRIX_FEATURES = ("chromium-experimental-subgroup-matrix", "subgroups")
_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software"}
_KIND_ORDER = ("discrete", "integrated", "other", "software")
_OLDEST_SOFTWARE_MESA = 26

_discovering = threading.Lock()


@dataclass(frozen=True)
class Adapter:
    runtime: Runtime
    name: str
    kind: str
    backend: str
    driver: str
    hardware_id: tuple[int, int]  # vendor and model
    matrix_shapes: tuple[MatrixShape, ...]  # the preferred one first
    problem: str | None  # why it must not be used
    handle: Any = field(compare=False, repr=False)
    twin: int = 0  # how many identical cards come before it

    @property
    def is_software(self) -> bool:
        return self.kind == "software"

    def __str__(self) -> str:
        return f"{self.name} ({self.kind}, {self.backend}, on {self.runtime})"


def is_installed(runtime: Runtime) -> bool:
    return runtime == "wgpu" or importlib.util.find_spec("wgpudawn") is not None


def dawn_extras() -> Any:
    return importlib.import_module("wgpudawn.backends.dawn.extras")


@functools.cache
def _import(runtime: Runtime) -> Any:
    software.activate()
    if not is_installed(runtime):
        raise DeviceError("the dawn runtime is missing: install wgpu-ep with its extra 'matrix'")
    if runtime == "dawn":
        dawn_extras().set_instance_extras(
            enable_toggles=["allow_unsafe_apis", "vulkan_enable_f16_on_nvidia"],
            disable_toggles=["timestamp_quantization"],
        )
    module = importlib.import_module("wgpudawn" if runtime == "dawn" else "wgpu")
    guard_against_fork(module)
    return module


@contextlib.contextmanager
def silenced_stderr() -> Iterator[None]:
    """Drivers and Dawn write to descriptor 2 during discovery, and offer no logging hook."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as null:  # noqa: PTH123
            os.dup2(null.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def list_adapters(runtime: Runtime = "wgpu") -> list[Adapter]:
    """Best first: hardware before software, and OpenGL last. Each call gives fresh handles."""
    refuse_after_fork()
    # Two threads that redirect stderr at once would leave it redirected.
    with _discovering:
        module = _import(runtime)
        with silenced_stderr():
            handles = module.gpu.enumerate_adapters_sync()
    found = [_describe(runtime, handle) for handle in handles]
    adapters = [replace(each, twin=found[:at].count(each)) for at, each in enumerate(found)]
    return sorted(
        (adapter for adapter in adapters if adapter.backend != "Null"),
        key=lambda adapter: (
            adapter.problem is not None,
            _KIND_ORDER.index(adapter.kind),
            adapter.backend.startswith("OpenGL"),
        ),
    )


def _describe(runtime: Runtime, handle: Any) -> Adapter:
    info = handle.info
    kind, driver = _KINDS.get(info["adapter_type"], "other"), info["description"]
    mesa = re.search(r"Mesa (\d+)", driver)
    outdated = kind == "software" and mesa and int(mesa[1]) < _OLDEST_SOFTWARE_MESA
    return Adapter(
        runtime,
        info["device"],
        kind,
        info["backend_type"],
        driver,
        (info["vendor_id"], info["device_id"]),
        _matrix_shapes(handle) if handle.features.issuperset(MATRIX_FEATURES) else (),
        f"software Mesa before {_OLDEST_SOFTWARE_MESA} can end loops early" if outdated else None,
        handle,
    )


def _matrix_shapes(handle: Any) -> tuple[MatrixShape, ...]:
    shapes = []
    for config in dawn_extras().get_adapter_properties(handle).get("subgroup_matrix_configs", ()):
        element = config["component_type"]
        exact_result = {"i8": "i32", "f16": "f32", "f32": "f32"}.get(element)
        least, most = config["min_subgroup_size"], config["max_subgroup_size"]
        can_pin = "subgroup-size-control" in handle.features
        if config["result_component_type"] != exact_result or 64 % config["k"]:
            continue
        if least != most and not can_pin and handle.info["backend_type"] != "Metal":
            continue
        # Metal runs matrix code in subgroups of 32, whatever range it reports.
        size, pinned = min(max(32, least), most), least != most and can_pin
        if element != "f16" or "shader-f16" in handle.features:
            shapes.append(MatrixShape(element, config["m"], config["n"], config["k"], size, pinned))
    order = ("i8", "f16", "f32")
    return tuple(sorted(shapes, key=lambda s: (order.index(s.element), -s.m * s.n * s.k)))
