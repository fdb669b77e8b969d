"""The buffers of one model: weights, a pool that its plans share, and staging for read-back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wgpu_ep.dtypes import Array, DType, device_dtype, to_device_bytes
from wgpu_ep.gpu.device import Buffer, Device
from wgpu_ep.resident import Block
from wgpu_ep.tensor import Constant
from wgpu_ep.tracing import round_up

_FLUSH_BYTES = 16 << 20
_MOST_SPARE_BYTES = 64 << 20


def capacity(size: int) -> int:
    """Room to grow, so that most new lengths keep their buffers and bind groups.

    Small buffers double. From 256 KiB up the step is at most an eighth, which bounds the waste.
    """
    whole = 1 << max(size - 1, 255).bit_length()
    return whole if whole <= 256 << 10 else round_up(size, whole // 16)


def _spare_bytes(weight_bytes: int) -> int:
    return min(weight_bytes // 10, _MOST_SPARE_BYTES)


class Memory:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.pool: list[Buffer] = []
        self.generation = 0  # changes whenever a buffer of the pool is replaced
        self._weights: dict[Constant, list[Buffer]] = {}
        self._staging: list[Buffer] = []
        self._unflushed = 0

    @property
    def weight_bytes(self) -> int:
        return sum(buffer.size for parts in self._weights.values() for buffer in parts)

    @property
    def pool_bytes(self) -> int:
        return sum(buffer.size for buffer in self.pool)

    @property
    def staging_bytes(self) -> int:
        return sum(buffer.size for buffer in self._staging)

    def weight(self, constant: Constant) -> list[Buffer]:
        if constant not in self._weights:
            data = to_device_bytes(constant.array)
            parts = [self.device.buffer(size) for size in self._split(data.size)]
            self.device.write(parts, data)
            self._weights[constant] = parts
            self._unflushed += data.size
            if self._unflushed > _FLUSH_BYTES:
                self.device.flush()
                self._unflushed = 0
        return self._weights[constant]

    def block(self, dtype: DType, shape: tuple[int, ...]) -> Block:
        """Buffers outside the pool, which are freed with the last array that shows them."""
        size = math.prod(shape) * device_dtype(dtype).itemsize
        return Block(self.device, [self.device.buffer(part) for part in self._split(size)], shape)

    def reserve(self, sizes: Sequence[int], weight_bytes: int) -> None:
        """A buffer that grows costs each of its dispatches a bind group, so it takes spare room.

        The room is in proportion to the model, and lets a short text be followed by a long one.
        """

        def roomy_buffer(size: int) -> Buffer:
            spare = _spare_bytes(weight_bytes) * size // max(sum(sizes), 1)
            self.generation += 1
            limit = self.device.target.binding_bytes
            return self.device.buffer(min(max(capacity(size), size + spare), limit))

        _grow(self.pool, sizes, roomy_buffer)

    def download(
        self, encoder: Any, tensors: Sequence[tuple[Sequence[Buffer], int, Array]]
    ) -> None:
        """Submit `encoder`, wait, and fill arrays from (buffers, byte offset, array) triples."""
        limit = self.device.target.binding_bytes
        batches: list[list[tuple[Buffer, int, int, Array]]] = [[]]
        used = [0]
        for buffers, offset, array in tensors:
            data = array.reshape(-1).view(np.uint8)
            for buffer, start in zip(buffers, range(0, data.size, limit), strict=False):
                piece = data[start : start + limit]
                if used[-1] + piece.size > limit:
                    batches.append([])
                    used.append(0)
                batches[-1].append((buffer, offset, used[-1], piece))
                used[-1] += round_up(piece.size, 16)
        _grow(self._staging, used, self._staging_buffer)
        for staging, batch in zip(self._staging, batches, strict=False):
            for buffer, offset, start, piece in batch:
                encoder.copy_buffer_to_buffer(
                    buffer, offset, staging, start, round_up(piece.size, 4)
                )
        self.device.handle.queue.submit([encoder.finish()])
        try:
            for staging, batch, size in zip(self._staging, batches, used, strict=False):
                if batch:
                    _copy_out(staging, size, batch)
        except BaseException:
            # After Ctrl-C a buffer can stay half mapped, and using it again aborts the process.
            self._staging = []
            raise

    def release(self) -> None:
        weights = (buffer for parts in self._weights.values() for buffer in parts)
        for buffer in (*weights, *self.pool, *self._staging):
            buffer.destroy()
        self._weights, self.pool, self._staging = {}, [], []
        self.generation += 1
        self.device.flush()

    def _split(self, size: int) -> list[int]:
        limit = self.device.target.binding_bytes
        return [min(size - start, limit) for start in range(0, max(size, 1), limit)]

    def _staging_buffer(self, size: int) -> Buffer:
        # Like the pool, it starts with room for a long text, in proportion to the model.
        room = _spare_bytes(self.weight_bytes) // 8
        return self.device.buffer(max(capacity(size), room), "MAP_READ|COPY_DST")


def _grow(buffers: list[Buffer], sizes: Sequence[int], make: Callable[[int], Buffer]) -> None:
    for position, size in enumerate(sizes):
        if position < len(buffers) and buffers[position].size >= size:
            continue
        replaced = buffers[position : position + 1]
        buffers[position : position + 1] = [make(size)]
        for old in replaced:
            old.destroy()


def _copy_out(staging: Buffer, size: int, batch: list[tuple[Buffer, int, int, Array]]) -> None:
    staging.map_sync("READ_NOSYNC", 0, size)
    mapped = np.frombuffer(staging.read_mapped(0, size, copy=False), np.uint8)
    for _, _, start, piece in batch:
        piece[:] = mapped[start : start + piece.size]
    del mapped
    staging.unmap()
