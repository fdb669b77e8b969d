"""Some nodes of a graph on one device, with the plans made for them so far."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from wgpu_ep.gpu.device import Device
from wgpu_ep.gpu.memory import Memory
from wgpu_ep.gpu.replay import Replay
from wgpu_ep.plan.nodes import BoundNode
from wgpu_ep.plan.planner import Planner
from wgpu_ep.resident import Feed, lend

_MOST_PLANS = 32


class Program:
    def __init__(self, nodes: Sequence[BoundNode], device: Device, fusion: bool = True) -> None:
        self.device = device
        self.planner = Planner(nodes, device.target, fusion)
        self.memory = Memory(device)
        self.plans_made = 0
        self.latest: Replay | None = None
        self._replays: list[tuple[object, Replay]] = []  # the most recently used first

    def run(
        self,
        feeds: Mapping[ir.Value, Feed],
        outputs: Sequence[ir.Value],
        resident: Sequence[ir.Value] = (),
    ) -> list[Any]:
        """The outputs as new arrays, or as DeviceArrays for those in `resident`."""
        with self.device.using():
            replay, values = self.prepare(feeds, outputs, resident)
            return replay.run(values)

    def prepare(
        self,
        feeds: Mapping[ir.Value, Feed],
        outputs: Sequence[ir.Value],
        resident: Sequence[ir.Value] = (),
    ) -> tuple[Replay, list[Any]]:
        """A plan that holds for these feeds, and the slots of its tape."""
        inputs, arrays = list(feeds), lend(list(feeds.values()))
        kinds = [(type(array), array.dtype, array.ndim) for array in arrays]
        signature = inputs, list(outputs), list(resident), kinds
        for position, (known, replay) in enumerate(self._replays):
            if known == signature and (values := replay.plan.recording.replay(arrays)) is not None:
                self._replays.insert(0, self._replays.pop(position))
                break
        else:
            replay = Replay(self.planner.plan(inputs, arrays, outputs, resident), self.memory)
            self.plans_made += 1
            self._replays = [(signature, replay), *self._replays[: _MOST_PLANS - 1]]
            values = replay.plan.recording.replay(arrays)
            assert values is not None
        self.latest = replay
        return replay, values

    def close(self) -> None:
        with self.device.using():
            self._replays, self.latest = [], None
            self.planner.constants.clear()
            self.memory.release()
