"""Rotary position embedding."""

from typing import Literal

import numpy as np

from wgpu_ep.dtypes import INT64, Array
from wgpu_ep.expression import Expr, select
from wgpu_ep.lowering import Lowering, require, require_rank, require_shape, require_type
from wgpu_ep.ops.attend import split_heads
from wgpu_ep.ops.indexing import checked_position
from wgpu_ep.registry import MICROSOFT, operator
from wgpu_ep.tensor import Tensor, coordinates


def rotate(
    graph: Lowering,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    name: str = "the position",
) -> Tensor:
    """Rotate the first channels of [batch, heads, length, size], in pairs.

    The tables are [positions, pairs], or [batch, length, pairs] if no positions are given.
    """
    require_type("cos_cache", cos, x.dtype)
    require_rank("cos_cache", cos, 3 if positions is None else 2)
    require_shape("sin_cache", sin, cos.shape)
    pairs = int(cos.shape[-1])
    require(0 < 2 * pairs <= x.shape[3], f"{pairs} pairs do not fit heads of size {x.shape[3]}")
    batch, head, token, channel = coordinates(x.shape)
    row: tuple[Expr, ...] = batch, token
    if positions is None:
        cos, sin = (each.broadcast((x.shape[0], x.shape[2], pairs)) for each in (cos, sin))
    else:
        positions = positions.broadcast((x.shape[0], x.shape[2]))
        at = batch * x.shape[2] + token
        row = (checked_position(graph, positions, at, cos.shape[0], name, wraps=False),)
    pair = channel // 2 if interleaved else channel % pairs
    leads = (channel % 2).equals(0) if interleaved else channel < pairs
    distance = 1 if interleaved else pairs
    own = x.element(batch, head, token, channel)
    other = x.element(batch, head, token, select(leads, channel + distance, channel - distance))
    turned = other * sin.element(*row, pair)
    value = own * cos.element(*row, pair) + select(leads, turned.apply("-{0}"), turned)
    if 2 * pairs != x.shape[3]:
        value = select(channel < 2 * pairs, value, own)
    return graph.map(x.dtype, x.shape, value, "attend")


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    graph: Lowering,
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    require_rank("the input", x, 3, 4)
    heads = x if x.rank == 4 else split_heads(graph, x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    require(cos_cache.rank > 0 and pairs <= cos_cache.shape[-1], f"the tables lack {pairs} pairs")
    require_shape("sin_cache", sin_cache, cos_cache.shape)
    cos, sin = (each.sliced(each.rank - 1, 0, pairs) for each in (cos_cache, sin_cache))
    out = rotate(graph, heads, cos, sin, position_ids, bool(interleaved), "position_ids")
    return out if x.rank == 4 else graph.reshape(out.transposed(0, 2, 1, 3), x.shape)


@operator("RotaryEmbedding", MICROSOFT)
def microsoft_rotary_embedding(
    graph: Lowering,
    input: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # onnxruntime's tables come scaled, and it too makes no use of this
    is_packed_batching: Literal[0] = 0,
) -> Tensor:
    require_rank("input", input, 3, 4)
    require_type("position_ids", position_ids, INT64)
    length = input.shape[-2]
    if position_ids.rank < 2:  # the position of the first token
        require(position_ids.size == 1, "position_ids must be one offset, or [batch, length]")
        position_ids = graph.host(_count_from, position_ids, length, shape=(length,))
    return rotary_embedding(
        graph,
        input,
        cos_cache,
        sin_cache,
        position_ids,
        interleaved=interleaved,
        num_heads=num_heads or input.shape[-1] // (2 * cos_cache.shape[-1]),
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _count_from(first: Array, length: int) -> Array:
    return np.arange(length) + first.reshape(())
