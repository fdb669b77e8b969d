"""Softmax and its relatives."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from wgpu_ep.dtypes import FLOATS
from wgpu_ep.expression import FLOAT_VALUE
from wgpu_ep.lowering import Lowering, require_type, resolve_axis
from wgpu_ep.ops.reductions import position_of_extreme
from wgpu_ep.passes import CellFunction, RowProducer, Size
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Tensor, coordinates
from wgpu_ep.tracing import ceil_div, is_traced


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


def _register(name: str, along_rows: Callable[[Lowering, Tensor], Tensor]) -> None:
    @operator(name, since=13)
    def along_axis(graph: Lowering, input: Tensor, *, axis: int = -1) -> Tensor:
        require_type("the input", input, *FLOATS)
        axis, last = resolve_axis(axis, input.rank), input.rank - 1
        if input.size == 0:
            return input
        return along_rows(graph, input.moved(axis, last)).moved(last, axis)

    @operator(name)
    def over_trailing_axes(graph: Lowering, input: Tensor, *, axis: int = 1) -> Tensor:
        axis = resolve_axis(axis, input.rank)
        rows = graph.reshape(input, (*input.shape[:axis], math.prod(input.shape[axis:])))
        return graph.reshape(along_axis(graph, rows), input.shape)


_register("Softmax", softmax)
_register("LogSoftmax", lambda graph, x: softmax(graph, x, logarithm=True))
_register("Hardmax", _hardmax)
