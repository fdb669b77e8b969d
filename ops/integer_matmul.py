"""The integer matmul family, which lies under QAttention, MatMulInteger and every fused form.

WGSL has no mixed-sign dot product, so uint8 values and their zero point both lose 128. The kernels
sum signed products, and the epilogue applies the zero points, exactly, in wrapping 32-bit integers:

    sum((a - za) * (b - zb)) = dot - za * column_sum - zb * (row_sum - depth * za)
"""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from wgpu_ep.dtypes import INT8, INT32, UINT8, Array
from wgpu_ep.expression import COLUMN, INDEX, INTEGER_VALUE, ROW, Expr, Parameter, lift, select
from wgpu_ep.lowering import Lowering, require, require_type
from wgpu_ep.ops.matmul_tiles import Tile, choose_tile
from wgpu_ep.ops.packing import pack_lines
from wgpu_ep.passes import In, IndexFunction, Out, Pass, RowProducer, Size, Takes
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Shape, Storage, Tensor, broadcast_shapes, describe
from wgpu_ep.tracing import ceil_div, derive, is_traced, round_up

_DEPTH_MULTIPLE = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerMatMul(RowProducer):
    a: In  # bytes [matrices, rows, 16 * depth]
    b: In  # signed bytes [matrices, columns, 16 * depth]
    a_matrix: IndexFunction  # which matrix of each operand a batch uses
    b_matrix: IndexFunction
    epilogue: Annotated[Expr, Takes(INTEGER_VALUE, INDEX, ROW, COLUMN)] = INTEGER_VALUE
    batches: Size
    rows: Size
    depth: Size
    unsigned_a: bool
    tile: Tile

    @property
    def template(self) -> str:  # type: ignore[override]
        return f"matmul_{self.tile.family}"

    @property
    def kernel(self) -> str:
        return self.tile.name

    def views(self) -> dict[str, str]:
        return {"a": "vec4u", "b": "vec4u"}

    def workgroups(self) -> int:
        tiles = ceil_div(self.rows, self.tile.rows) * ceil_div(self.columns, self.tile.columns)
        return self.batches * tiles


@dataclass(frozen=True, eq=False, kw_only=True)
class LineSums(Pass):
    template = "line_sums"

    input: In  # bytes [lines, 16 * depth]
    out: Out  # i32 [lines]
    lines: Size
    depth: Size
    unsigned: bool

    def views(self) -> dict[str, str]:
        return {"input": "vec4u"}

    def workgroups(self) -> int:
        return ceil_div(self.lines, 8)


class _Operand(NamedTuple):
    packed: Tensor  # [..., lines, padded depth]
    sums: Tensor  # i32 [..., lines]; dropped from the plan if no zero point needs it


@operator("MatMulInteger", since=10)
def matmul_integer(
    graph: Lowering,
    a: Tensor,
    b: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
) -> Tensor:
    return integer_matmul(graph, a, b, a_zero_point, b_zero_point)


def integer_matmul(
    graph: Lowering,
    a: Tensor,
    b: Tensor,
    a_zero_point: Tensor | None,
    b_zero_point: Tensor | None,
    stage: str = "feed-forward",
) -> Tensor:
    """(a - a_zero_point) @ (b - b_zero_point) in int32, with NumPy's rules for shapes."""
    require_type("the left operand", a, UINT8, INT8)
    require_type("the right operand", b, UINT8, INT8)
    a, b, result_shape = as_matrices(a, b)
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    depth = b.shape[-2] if is_traced(depth) else depth
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, rows, columns)

    padded = round_up(derive(max, depth, 1), _DEPTH_MULTIPLE)
    left = _pack(graph, a, padded, stage, keep_sign=True)
    right = _pack(graph, b.transposed(*range(b.rank - 2), -1, -2), padded, stage, keep_sign=False)
    a_zero = _signed_zero_point(graph, a, a_zero_point, (*a.shape[:-1], 1), shape)
    b_zero = _signed_zero_point(graph, b, b_zero_point, (*b.shape[:-2], 1, columns), shape)
    value: Expr = INTEGER_VALUE
    if a_zero is not None:
        value -= a_zero * right.sums.unsqueezed(b.rank - 2).broadcast(shape).at()
    if b_zero is not None:
        row_sum = left.sums.unsqueezed(a.rank - 1).broadcast(shape).at()
        if a_zero is not None:
            row_sum -= a_zero * Parameter("i32", value=depth)
        value -= b_zero * row_sum

    if b.rank == 2:  # one weight for the whole batch: its rows are simply more rows
        batch, rows = (), math.prod(batch) * rows
    multiple = _DEPTH_MULTIPLE if is_traced(padded) else padded & -padded
    out = graph.new(INT32, result_shape)
    step = IntegerMatMul(
        out=out,
        a=left.packed,
        b=right.packed,
        a_matrix=_matrix_of_batch(a, batch),
        b_matrix=_matrix_of_batch(b, batch),
        epilogue=value,
        batches=math.prod(batch),
        rows=rows,
        columns=columns,
        depth=padded // 16,
        unsigned_a=left.packed.dtype == UINT8,
        tile=choose_tile(graph.target, rows, multiple),
    )
    graph.emit(step, stage)
    return out


def as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Shape]:
    """Both operands with at least two axes, and the shape of their product."""
    mismatch = f"shapes {describe(a.shape)} and {describe(b.shape)} cannot be multiplied"
    require(a.rank > 0 and b.rank > 0 and a.shape[-1] == b.shape[max(b.rank - 2, 0)], mismatch)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ()))
    return a if a.rank > 1 else a.unsqueezed(0), b if b.rank > 1 else b.unsqueezed(1), shape


def _matrix_of_batch(operand: Tensor, batch: Shape) -> Expr:
    if not batch:
        return lift(0, "u32")
    own = operand.shape[:-2]
    return Tensor.over(Storage(INT32, math.prod(own)), own).broadcast(batch).address()


def _pack(graph: Lowering, lines: Tensor, padded: int, stage: str, keep_sign: bool) -> _Operand:
    """Make the depth contiguous and padded with zeros. A weight is packed once, on the host."""
    *outer, depth = lines.shape
    shape = (*outer, padded)
    if lines.is_on_host:
        packed = graph.host(_pack_signed, lines, padded, shape=shape)
        return _Operand(packed, graph.host(_sum_lines, packed, shape=outer))
    packed = lines
    if not (keep_sign and lines.is_dense and depth == padded):
        position = INDEX % padded
        byte = lines.at(INDEX // padded * depth + position).to("i32") - _bias(lines)
        packed = graph.map(INT8, shape, select(position < depth, byte, 0), stage)
    sums = graph.new(INT32, outer)
    unsigned = packed.dtype == UINT8
    step = LineSums(input=packed, out=sums, lines=sums.size, depth=padded // 16, unsigned=unsigned)
    graph.emit(step, stage)
    return _Operand(packed, sums)


def _bias(operand: Tensor) -> int:
    return 128 if operand.dtype == UINT8 else 0


def _pack_signed(lines: Array, padded: int) -> Array:
    return pack_lines((lines ^ 0x80).view(np.int8) if lines.dtype == UINT8 else lines, padded)


def _sum_lines(packed: Array) -> Array:
    return np.asarray(packed.sum(axis=-1, dtype=np.int32))


def _signed_zero_point(
    graph: Lowering, operand: Tensor, zero_point: Tensor | None, per_line: Shape, shape: Shape
) -> Expr | None:
    """The zero point at each element of the product, or None where it is known to be 0."""
    bias = _bias(operand)
    if zero_point is None:
        return lift(-bias, "i32") if bias else None
    require_type("a zero point", zero_point, operand.dtype)
    if zero_point.size == 1:
        zero_point = graph.reshape(zero_point, ())
    elif zero_point.rank == 1 and per_line[-1] == 1:  # one for each row
        zero_point = zero_point.unsqueezed(1)
    zero_point.broadcast(per_line)
    known = graph.value(zero_point)
    if known is not None and (known == bias).all():
        return None
    return zero_point.broadcast(shape).at().to("i32") - bias
