"""MatMulNBits: floats by weights of 2, 4 or 8 bits, which stay packed as the file has them."""

import math
from dataclasses import replace
from typing import Literal

from wgpu_ep.dtypes import FLOAT16, FLOAT32, UINT8
from wgpu_ep.errors import UnsupportedError
from wgpu_ep.expression import INDEX, Expr, Parameter, lift
from wgpu_ep.lowering import Lowering, require, require_shape, require_type
from wgpu_ep.ops.float_matmul import (
    POSITION,
    START,
    FloatMatMul,
    Lines,
    Packing,
    finish_gemm,
    lines_of,
)
from wgpu_ep.ops.float_tiles import choose_float_tile
from wgpu_ep.registry import MICROSOFT, operator
from wgpu_ep.tensor import Tensor, describe
from wgpu_ep.tracing import ceil_div


@operator("MatMulNBits", MICROSOFT)
def matmul_nbits(
    graph: Lowering,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """`accuracy_level` permits a coarser type for A. Sums are in float32 at every level."""
    if g_idx is not None:
        raise UnsupportedError("g_idx is not supported")
    require_type("A", a, FLOAT32, FLOAT16)
    require_type("B", b, UINT8)
    require_type("scales", scales, a.dtype)
    require(
        block_size >= 16 and block_size.bit_count() == 1,
        f"block_size is {block_size}, but must be a power of two, at least 16",
    )
    require(a.rank > 0 and a.shape[-1] == K, f"A has shape {describe(a.shape)}, but K is {K}")
    blocks, block_words = ceil_div(K, block_size), block_size * bits // 32
    require_shape("B", b, (N, blocks, 4 * block_words))
    require_shape("scales", scales, (N, blocks), (N * blocks,))

    rows = math.prod(a.shape[:-1])
    tile, words = choose_float_tile(graph.target, rows), 1
    if not tile.is_staged:
        # With few rows the time goes to fetching weights, so they come 16 bytes at a time.
        words = min(block_words, 4) if tile.rows <= 4 else 1
        tile = replace(tile, quads=words * 8 // bits)
    out = graph.new(a.dtype, (*a.shape[:-1], N))
    step = FloatMatMul.of(
        out,
        lines_of(graph, a if a.rank > 1 else a.unsqueezed(0), K, a.shape[:-2]),
        Lines(INDEX, view=graph.dense(b)),
        (1, rows, N, K),
        tile,
        packing=Packing(bits, block_size),
        b_stride=blocks * block_words // words,
        b_scale=scales.at(_cell(blocks)),
        b_zero=_zero_point(zero_points, scales, N, blocks, bits),
    )
    graph.emit(step, "feed-forward")
    if bias is None:
        return out
    require_shape("bias", bias, (N,))
    return finish_gemm(graph, out, bias)


def _cell(width: int, position: Expr = POSITION) -> Expr:
    """The index into [columns, width]. The width is a uniform, so that layers share a shader."""
    return START * Parameter("u32", value=width) + position


def _zero_point(
    zero_points: Tensor | None, scales: Tensor, columns: int, blocks: int, bits: int
) -> Expr:
    if zero_points is None:
        return lift(2 ** (bits - 1), "f32")
    require_type("zero_points", zero_points, UINT8, scales.dtype)
    in_byte = 8 // bits if zero_points.dtype == UINT8 else 1
    width = ceil_div(blocks, in_byte)
    require_shape("zero_points", zero_points, (columns, width), (columns * width,))
    stored = zero_points.at(_cell(width, POSITION // in_byte))
    if in_byte > 1:
        stored = stored.apply("{0} >> {1}", POSITION % in_byte * bits) & (2**bits - 1)
    return stored.to("f32")
