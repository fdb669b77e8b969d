"""Measures ordinary calls from outside: the bytes they move, and how long they wait."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from wgpu_ep.gpu.device import Device


@dataclass
class Traffic:
    uploaded: int = 0  # bytes
    downloaded: int = 0
    host_seconds: float = 0.0  # the time of the block, less its waits for the GPU


@contextlib.contextmanager
def metered(device: Device) -> Iterator[Traffic]:
    """Counts at the runtime's own entry points, so the engine carries no counters to miss.

    The meter sees the whole process: use it while no other thread is on the GPU.
    """
    traffic = Traffic()
    # A software GPU takes the host's own cores and can block in a submit, so wall time would count
    # its work as the host's.
    clock = time.thread_time if device.adapter.is_software else time.perf_counter
    with device.using():
        queue_type, buffer_type = type(device.handle.queue), type(device.buffer(16))
    write_buffer, map_sync = queue_type.write_buffer, buffer_type.map_sync

    def counted_write(queue: Any, buffer: Any, offset: int, data: Any) -> None:
        traffic.uploaded += memoryview(data).nbytes
        write_buffer(queue, buffer, offset, data)

    def timed_map(buffer: Any, mode: str, offset: int = 0, size: int | None = None) -> None:
        start = clock()
        map_sync(buffer, mode, offset, size)
        traffic.host_seconds -= clock() - start
        traffic.downloaded += buffer.size - offset if size is None else size

    with (
        mock.patch.object(queue_type, "write_buffer", counted_write),
        mock.patch.object(buffer_type, "map_sync", timed_map),
    ):
        began = clock()
        yield traffic
        traffic.host_seconds += clock() - began
