"""The provider's options."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, get_args, get_origin

from wgpu_ep.errors import InputError

PROVIDER = "WgpuExecutionProvider"
CPU_PROVIDER = "CPUExecutionProvider"

Kernel = Literal["auto", "dp4a", "matrix", "matrix-float"]


@dataclass(frozen=True)
class Options:
    # A number from `wgpu-ep devices`, or part of an adapter's name.
    adapter: str = "auto"
    kernel: Kernel = "auto"
    runtime: Literal["auto", "wgpu", "dawn"] = "auto"
    # "default" keeps to WebGPU's default limits, as the weakest conforming device would.
    limits: Literal["adapter", "default"] = "adapter"
    # "hardware" gives a software GPU the tiles of a hardware one, so that tests can reach them.
    tiles: Literal["auto", "hardware"] = "auto"
    fusion: Literal["on", "off"] = "on"

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> Self:
        """Values are taken as strings, as onnxruntime takes them."""
        types = {field.name: field.type for field in fields(cls)}
        values: dict[str, Any] = {name: str(value) for name, value in (given or {}).items()}
        for name, value in values.items():
            if name not in types:
                raise InputError(f"unknown option {name!r}; the options are {', '.join(types)}")
            choices = get_args(types[name])
            if get_origin(types[name]) is Literal and value not in choices:
                raise InputError(f"option {name} is {value!r}; choose from {', '.join(choices)}")
        return cls(**values)
