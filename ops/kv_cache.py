"""The past-state and present-state stages of attention."""

from dataclasses import dataclass

from wgpu_ep.expression import Expr, Parameter
from wgpu_ep.lowering import Lowering
from wgpu_ep.passes import IndexFunction, Out, Pass, Size
from wgpu_ep.tensor import Tensor
from wgpu_ep.tracing import ceil_div


@dataclass(frozen=True, eq=False, kw_only=True)
class CacheWrite(Pass):
    template = "cache_write"

    cache: Out  # f32 [lines, capacity, width]
    source: IndexFunction  # f32 [lines, tokens, width]
    first_position: IndexFunction  # by line
    size: Size
    tokens: Size
    capacity: Size
    width: int

    def workgroups(self) -> int:
        return ceil_div(self.size, 256)


def extend_cache(graph: Lowering, past: Tensor | None, new: Tensor) -> Tensor:
    """`past` followed by `new` along the token axis, which is the last but one."""
    *lines, tokens, width = new.shape
    known = 0 if past is None else past.shape[-2]
    present = graph.new(new.dtype, (*lines, known + tokens, width))
    if past is not None and known > 0:
        _write(graph, present, past, Parameter("u32", value=0), "past-state")
    _write(graph, present, new, Parameter("u32", value=known), "present-state")
    return present


def _write(graph: Lowering, cache: Tensor, source: Tensor, position: Expr, stage: str) -> None:
    step = CacheWrite(
        cache=cache,
        source=source.at(),
        first_position=position,
        size=source.size,
        tokens=source.shape[-2],
        capacity=cache.shape[-2],
        width=int(source.shape[-1]),
    )
    graph.emit(step, stage)
