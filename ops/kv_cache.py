"""The past-state and present-state stages of attention."""

from dataclasses import dataclass

from wgpu_ep.lowering import Lowering
from wgpu_ep.passes import IndexFunction, Out, Pass, Size
from wgpu_ep.resident import CACHE_RANK, Cache, Fed
from wgpu_ep.tensor import Shape, Tensor, dense_strides
from wgpu_ep.tracing import ceil_div, derive, same

_LEAST_CAPACITY = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class CacheWrite(Pass):
    template = "cache_write"

    cache: Out  # f32 [lines, capacity, width]
    source: IndexFunction  # f32 [lines, tokens, width]
    size: Size
    tokens: Size
    start: Size
    line_stride: Size
    width: int

    def workgroups(self) -> int:
        return ceil_div(self.size, 256)


def extend_cache(graph: Lowering, past: Tensor | None, new: Tensor) -> Tensor:
    """`past` followed by `new` along the token axis, which is the last but one.

    A past that lives on the device is continued in place on the runs where it has room.
    """
    *lines, tokens, width = new.shape
    known = 0 if past is None else past.shape[-2]
    shape = (*lines, known + tokens, width)
    fed = past and past.storage
    if isinstance(fed, Fed) and past is fed.view and len(shape) >= CACHE_RANK and not fed.claimed:
        cache = _continue(graph, fed, shape)
        present, copied = cache.view, 1 - cache.in_place
    else:
        present, copied = graph.new(new.dtype, shape), 1
    if past is not None and not same(known, 0):
        _write(graph, present, past, 0, past.size * copied, "past-state")
    _write(graph, present, new, known, new.size, "present-state")
    return present


def _continue(graph: Lowering, past: Fed, shape: Shape) -> Cache:
    past.claimed = True
    tape, total = graph.tape, shape[-2]
    room = tape.integer(getattr, past.slot, tape.literal("room"))
    block_shape = (*shape[:-2], derive(_capacity, room, total), shape[-1])
    in_place = derive(_has_room, room, total)
    cache = Cache(past.dtype, graph.new(past.dtype, block_shape).size, past, in_place, block_shape)
    cache.view = Tensor(cache, shape, dense_strides(block_shape))
    return cache


def _has_room(room: int, total: int) -> int:
    return int(0 < total <= room)


def _capacity(room: int, total: int) -> int:
    """Doubling makes the copies cost a constant amount for each token."""
    return room if _has_room(room, total) else max(1 << total.bit_length(), _LEAST_CAPACITY)


def _write(
    graph: Lowering, cache: Tensor, source: Tensor, start: int, size: int, stage: str
) -> None:
    width = int(source.shape[-1])
    step = CacheWrite(
        cache=cache,
        source=source.at(),
        size=size,
        start=start,
        tokens=source.shape[-2],
        line_stride=cache.strides[-3],
        width=width,
    )
    graph.emit(step, stage)
