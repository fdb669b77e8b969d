"""Arrays that stay on the device between runs.

A key/value cache has spare capacity along its token axis, the last but one. Appending never changes
an element that an existing array shows, so several arrays can be prefixes of one block.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from wgpu_ep.dtypes import Array, DType
from wgpu_ep.tensor import Shape, Storage, Tensor, dense_strides
from wgpu_ep.tracing import Tape

CACHE_RANK = 4  # arrays of a lower rank never have spare capacity


@dataclass(eq=False)
class Block:
    device: Any
    buffers: list[Any]
    shape: tuple[int, ...]  # with the capacity in place of the number of tokens
    arrays: weakref.WeakSet[DeviceArray] = field(default_factory=weakref.WeakSet)

    def show(self, dtype: DType, shape: tuple[int, ...]) -> DeviceArray:
        array = DeviceArray(self, dtype, shape)
        self.arrays.add(array)
        return array


@dataclass(frozen=True, eq=False)
class DeviceArray:
    block: Block
    dtype: DType
    shape: tuple[int, ...]
    room: int = 0  # the tokens that the present run may fill the block to, if it may append

    @property
    def ndim(self) -> int:
        return len(self.shape)


Feed: TypeAlias = Array | DeviceArray


def lend(feeds: Sequence[Feed]) -> list[Feed]:
    """The feeds, with room on each array that one run can append to without harming another.

    That rules out a block that is fed twice, or that a longer array still shows.
    """
    uses = Counter(feed.block for feed in feeds if isinstance(feed, DeviceArray))
    if not uses:
        return list(feeds)

    def lent(feed: Feed) -> Feed:
        if not isinstance(feed, DeviceArray) or feed.ndim < CACHE_RANK or uses[feed.block] > 1:
            return feed
        if any(other.shape[-2] > feed.shape[-2] for other in feed.block.arrays):
            return feed
        return DeviceArray(feed.block, feed.dtype, feed.shape, room=feed.block.shape[-2])

    return [lent(feed) for feed in feeds]


@dataclass(eq=False)
class Fed(Storage):
    """In a plan: the block of the DeviceArray in the tape's `slot`."""

    slot: int
    view: Tensor = field(init=False)
    claimed: bool = False  # a Cache continues it


@dataclass(eq=False)
class Cache(Storage):
    """In a plan: the block of `past` on the runs where `in_place` is 1, else a new block."""

    past: Fed
    in_place: int
    block_shape: Shape
    view: Tensor = field(init=False)


def fed_tensor(tape: Tape, slot: int, dtype: DType, shape: Sequence[int]) -> Tensor:
    block_shape = list(shape)
    if len(shape) >= CACHE_RANK:
        block_shape[-2] = tape.integer(_capacity, slot)
    storage = Fed(dtype, math.prod(block_shape), slot)
    storage.view = Tensor(storage, tuple(shape), dense_strides(block_shape))
    return storage.view


def _capacity(array: DeviceArray) -> int:
    return array.block.shape[-2]
