"""What every report says of where and how it was measured."""

import importlib.metadata
import os
from dataclasses import dataclass
from typing import Self

from wgpu_ep.bench.contenders import Contender
from wgpu_ep.bench.timing import timed
from wgpu_ep.devices import open_device
from wgpu_ep.options import Options

_PACKAGES = ("wgpu-ep", "wgpu", "wgpudawn", "onnxruntime", "onnxruntime-ep-webgpu", "torch")


@dataclass(frozen=True)
class Machine:
    adapter: str
    driver: str
    software: bool
    kernel: str
    tuned: dict[str, str]
    open_ms: float  # next to nothing if the process had the device open already
    cpus: int | None
    versions: dict[str, str]

    @classmethod
    def open(cls, options: Options) -> Self:
        device, seconds = timed(lambda: open_device(options))
        versions = {
            name: found.version
            for name in _PACKAGES
            for found in importlib.metadata.distributions(name=name)
        }
        adapter = device.adapter
        return cls(
            str(adapter),
            adapter.driver,
            adapter.is_software,
            device.kernel,
            dict(device.target.tuned),
            seconds * 1e3,
            os.cpu_count(),
            versions,
        )


@dataclass(frozen=True)
class Entry:
    name: str
    file: str
    load_ms: float | None
    placement: str | None
    failure: str | None

    @classmethod
    def of(cls, who: Contender) -> Self:
        return cls(who.name, str(who.path), who.load_ms, who.placement, who.failure)
