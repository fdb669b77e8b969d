"""Softmax and its relatives."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from wgpu_ep.dtypes import FLOATS
from wgpu_ep.expression import FLOAT_VALUE
from wgpu_ep.graph.rewrites.fused import INTERNAL
from wgpu_ep.lowering import Lowering, require_type, resolve_axis
from wgpu_ep.ops.control_flow import Body
from wgpu_ep.ops.fused import suits_kernel
from wgpu_ep.ops.reductions import position_of_extreme
from wgpu_ep.passes import CellFunction, RowProducer, Size
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Tensor, coordinates
from wgpu_ep.tracing import ceil_div, is_traced

_RowFunction = Callable[[Lowering, Tensor], Tensor]


@dataclass(frozen=True, eq=False, kw_only=True)
class Softmax(RowProducer):
    template = "softmax"

    input: CellFunction  # f32 [rows, columns]
    rows: Size
    lanes: int
    logarithm: bool

    def workgroups(self) -> int:
        return ceil_div(self.rows, max(64 // self.lanes, 1))


def softmax(graph: Lowering, x: Tensor, logarithm: bool = False) -> Tensor:
    """Along the last axis."""
    columns, out = x.shape[-1], graph.new(x.dtype, x.shape)
    short = not is_traced(columns) and columns <= 16
    lanes = 256 if columns > 16384 else 1 if short else 8 if graph.target.software else 32
    step = Softmax(
        out=out,
        input=x.at(),
        epilogue=FLOAT_VALUE,
        rows=math.prod(x.shape[:-1]),
        columns=columns,
        lanes=lanes,
        logarithm=logarithm,
    )
    graph.emit(step)
    return out


def _hardmax(graph: Lowering, x: Tensor) -> Tensor:
    winners = position_of_extreme(graph, "max", x, x.rank - 1, last=False)
    row, column = coordinates((winners.size, x.shape[-1]))
    return graph.map(x.dtype, x.shape, winners.at(row).to("u32").equals(column))


def _along(graph: Lowering, rows: _RowFunction, x: Tensor, axis: int) -> Tensor:
    require_type("the input", x, *FLOATS)
    axis, last = resolve_axis(axis, x.rank), x.rank - 1
    return x if x.size == 0 else rows(graph, x.moved(axis, last)).moved(last, axis)


def _register(name: str, rows: _RowFunction) -> None:
    @operator(name, since=13)
    def along_axis(graph: Lowering, input: Tensor, *, axis: int = -1) -> Tensor:
        return _along(graph, rows, input, axis)

    @operator(name)
    def over_trailing_axes(graph: Lowering, input: Tensor, *, axis: int = 1) -> Tensor:
        axis = resolve_axis(axis, input.rank)
        flat = graph.reshape(input, (*input.shape[:axis], math.prod(input.shape[axis:])))
        return graph.reshape(_along(graph, rows, flat, -1), input.shape)


_log_softmax = functools.partial(softmax, logarithm=True)
_register("Softmax", softmax)
_register("LogSoftmax", _log_softmax)
_register("Hardmax", _hardmax)


@operator("FusedLogSoftmax", INTERNAL)
def fused_log_softmax(graph: Lowering, x: Tensor, *rest: Tensor, axis: int, plain: Body) -> Tensor:
    return _along(graph, _log_softmax, x, axis) if suits_kernel(x) else plain()[0]
