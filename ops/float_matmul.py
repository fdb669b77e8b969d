"""The float matmul family, which lies under MatMul, Gemm, Conv and MatMulNBits."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from wgpu_ep.dtypes import FLOAT16, FLOAT32
from wgpu_ep.errors import UnsupportedError
from wgpu_ep.expression import Argument, Expr, Parameter
from wgpu_ep.lowering import Lowering, require, require_rank, require_type
from wgpu_ep.ops.float_tiles import FloatTile, choose_float_tile
from wgpu_ep.ops.integer_matmul import as_matrices
from wgpu_ep.ops.packing import pack_lines
from wgpu_ep.passes import In, IndexFunction, RowProducer, Size, Takes
from wgpu_ep.registry import MICROSOFT, operator
from wgpu_ep.tensor import Shape, Tensor, broadcast_shapes
from wgpu_ep.tracing import ceil_div, is_traced, round_up, same

START, POSITION = Argument("u32", "start"), Argument("u32", "position")
LineFunction = Annotated[Expr, Takes(START, POSITION)]


class Packing(NamedTuple):
    bits: int
    block: int  # terms that share a scale and a zero point


class Lines(NamedTuple):
    """An operand: the rows of the left matrices, or the columns of the right ones."""

    start: Expr  # of the line whose number, counted through all batches, is INDEX
    view: Tensor | None = None  # read as vec4, which is then the unit of `start`
    term: Expr | None = None  # or else: the value at POSITION in the line that has START


@dataclass(frozen=True, eq=False, kw_only=True)
class FloatMatMul(RowProducer):
    rereads = True

    a: In | None  # the three fields of `Lines`, for each side
    a_line: IndexFunction
    a_term: LineFunction | None
    b: In | None
    b_line: IndexFunction
    b_term: LineFunction | None
    batches: Size
    rows: Size
    terms: Size
    depth: Size  # in quads, rounded up to whole steps
    ragged: bool  # the last step may pass the last term
    tile: FloatTile
    # For a packed b: the loads in a column, and the values of each block of a column.
    packing: Packing | None = None
    b_stride: Size | None = None
    b_scale: LineFunction | None = None
    b_zero: LineFunction | None = None

    @staticmethod
    def of(
        out: Tensor, a: Lines, b: Lines, sizes: Shape, tile: FloatTile, **packed: Any
    ) -> "FloatMatMul":
        """`sizes` is (batches, rows, columns, terms)."""
        batches, rows, columns, terms = sizes
        return FloatMatMul(
            out=out,
            a=a.view,
            a_line=a.start,
            a_term=a.term,
            b=b.view,
            b_line=b.start,
            b_term=b.term,
            batches=batches,
            rows=rows,
            columns=columns,
            terms=terms,
            depth=round_up(ceil_div(terms, 4), tile.quads),
            ragged=not same(terms % (4 * tile.quads), 0),
            tile=tile,
            **packed,
        )

    @property
    def template(self) -> str:  # type: ignore[override]
        return "float_matmul_staged" if self.tile.is_staged else "float_matmul_direct"

    @property
    def kernel(self) -> str:
        return f"{f'int{self.packing.bits}' if self.packing else 'float'}-{self.tile.name}"

    def views(self) -> dict[str, str]:
        if self.packing is None:
            return {"a": "vec4f", "b": "vec4f"}
        words = 1 if self.tile.is_staged else self.tile.quads * self.packing.bits // 8
        return {"a": "vec4f", "b": f"vec{words}u" if words > 1 else "u32"}

    def workgroups(self) -> int:
        down = ceil_div(self.rows, self.tile.rows)
        return self.batches * down * ceil_div(self.columns, self.tile.columns)


@operator("MatMul")
def matmul(graph: Lowering, a: Tensor, b: Tensor) -> Tensor:
    return float_matmul(graph, a, b)


@operator("Gemm", since=7)
def gemm(
    graph: Lowering,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = float_matmul(graph, *gemm_operands(a, b, transA, transB))
    return finish_gemm(graph, product, c, alpha, beta)


def finish_gemm(
    graph: Lowering, product: Tensor, c: Tensor | None, alpha: float = 1.0, beta: float = 1.0
) -> Tensor:
    """alpha * product + beta * c, which fusion makes the epilogue of the product."""
    value = _scaled(product.at(), alpha)
    if c is not None and beta != 0:
        require_type("the bias", c, product.dtype)
        value += _scaled(c.broadcast(product.shape).at(), beta)
    return graph.map(product.dtype, product.shape, value)


def gemm_operands(a: Tensor, b: Tensor, flip_a: int, flip_b: int) -> tuple[Tensor, Tensor]:
    require_rank("B", b, 2)
    return _flipped(a, flip_a), _flipped(b, flip_b)


@operator("FusedMatMul", MICROSOFT)
def fused_matmul(
    graph: Lowering,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(operand: Tensor, flip: int, rows_lead: int) -> Tensor:
        if rows_lead:
            require(a.rank == b.rank >= 3, "transBatch needs operands of one rank, at least 3")
            operand = operand.transposed(*range(1, operand.rank - 1), 0, -1)
        return _flipped(operand, flip)

    left, right = arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)
    return finish_gemm(graph, float_matmul(graph, left, right), None, alpha)


def float_matmul(graph: Lowering, a: Tensor, b: Tensor, stage: str = "feed-forward") -> Tensor:
    """a @ b, with NumPy's rules for shapes. Either may be any view; sums are float32."""
    if a.dtype.kind in "iu":
        raise UnsupportedError(f"a product of {a.dtype} matrices is not supported")
    require_type("the left operand", a, FLOAT32, FLOAT16)
    require_type("the right operand", b, a.dtype)
    a, b, shape = as_matrices(a, b)
    rows, columns = a.shape[-2], b.shape[-1]
    terms = b.shape[-2] if is_traced(a.shape[-1]) else a.shape[-1]
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left = lines_of(graph, a, terms, batch)
    if b.rank == 2:  # one weight for the whole batch: its rows are simply more rows
        batch, rows = (), math.prod(batch) * rows
    right = lines_of(graph, _flipped(b), terms, batch)
    out, sizes = graph.new(a.dtype, shape), (math.prod(batch), rows, columns, terms)
    tile = choose_float_tile(graph.target, rows)
    graph.emit(FloatMatMul.of(out, left, right, sizes, tile), stage)
    return out


def lines_of(graph: Lowering, lines: Tensor, terms: int, batch: Shape) -> Lines:
    """The operand [..., lines, terms], broadcast to `batch`. A weight is laid out once as vec4."""
    outer = lines.shape[:-1]
    if lines.is_dense:  # `terms` may be a plain int where the tensor's own size is traced
        lines = Tensor.over(lines.storage, (*outer, terms))
    if lines.is_constant and not _is_in_quads(lines):
        padded = round_up(lines.shape[-1], 4)
        lines = graph.host(pack_lines, lines, padded, shape=(*outer, padded))
    start = lines.picked(lines.rank - 1, 0).broadcast((*batch, outer[-1])).address()
    if _is_in_quads(lines):
        return Lines(start // 4, view=lines)
    return Lines(start, term=lines.load(START + POSITION * lines.strides[-1]))


def _is_in_quads(lines: Tensor) -> bool:
    steps = zip(lines.shape[:-1], lines.strides, strict=False)
    aligned = (lines.offset, lines.shape[-1], *(step for size, step in steps if not same(size, 1)))
    return same(lines.strides[-1], 1) and all(same(each % 4, 0) for each in aligned)


def _flipped(matrices: Tensor, flip: int = 1) -> Tensor:
    if not flip or matrices.rank < 2:
        return matrices
    return matrices.transposed(*range(matrices.rank - 2), -1, -2)


def _scaled(value: Expr, factor: float) -> Expr:
    return value if factor == 1 else value * Parameter("f32", value=factor)
