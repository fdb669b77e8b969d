"""The runtime's side of profiling: GPU timestamps."""

from typing import Any

import numpy as np

from wgpu_ep.dtypes import Array
from wgpu_ep.gpu.device import Device
from wgpu_ep.gpu.native import seconds_per_tick
from wgpu_ep.gpu.replay import Replay

_SET_SIZE = 4096  # the most queries that WebGPU allows in a set


def has_timestamps(device: Device) -> bool:
    return "timestamp-query" in device.handle.features


def submit(device: Device, commands: Any) -> None:
    device.handle.queue.submit([commands])


class Timestamps:
    """Times the dispatches of one run. A pass takes one pair of stamps, so each gets its own.

    Each dispatch runs `repeats` times in a row. Repeating the whole plan would not do, since it
    may overwrite its inputs.
    """

    def __init__(self, replay: Replay, repeats: int = 1) -> None:
        self._replay, self._device, self._repeats = replay, replay.device, repeats
        self._count = 2 * repeats * len(replay.plan.dispatches)
        self._sets = [
            self._device.handle.create_query_set(
                type="timestamp", count=min(self._count - start, _SET_SIZE)
            )
            for start in range(0, self._count, _SET_SIZE)
        ]
        self._resolved = self._device.buffer(8 * self._count, "QUERY_RESOLVE|COPY_SRC")

    def record(self, encoder: Any) -> None:
        for number in range(self._count // 2):
            position = number // self._repeats
            which, first = divmod(2 * number, _SET_SIZE)
            writes = {
                "query_set": self._sets[which],
                "beginning_of_pass_write_index": first,
                "end_of_pass_write_index": first + 1,
            }
            self._replay.record(encoder, position, position + 1, timestamp_writes=writes)

    def read(self) -> Array:
        """[passes, 2] starts and ends, in seconds from the first. The work must be done."""
        if not self._count:
            return np.zeros((0, 2))
        encoder = self._replay.encoder()
        for which, queries in enumerate(self._sets):
            encoder.resolve_query_set(
                queries, 0, queries.count, self._resolved, 8 * which * _SET_SIZE
            )
        submit(self._device, encoder.finish())
        data = self._device.handle.queue.read_buffer(self._resolved, 0, 8 * self._count)
        ticks = np.frombuffer(data, np.int64).reshape(-1, 2)
        # A driver may leave the stamps of an empty dispatch at zero, or a pair out of order.
        ticks = np.maximum(ticks, np.maximum.accumulate(ticks[:, :1]))
        return np.asarray((ticks - ticks[0, 0]) * seconds_per_tick(self._device))


def wait(device: Device) -> None:
    """Block until all that was submitted is done."""
    marker = device.buffer(16, "MAP_READ|COPY_DST")
    encoder = device.handle.create_command_encoder()
    encoder.clear_buffer(marker)
    submit(device, encoder.finish())
    marker.map_sync("READ_NOSYNC")
    marker.unmap()
