"""onnxruntime's float attention operators: Attention and MultiHeadAttention."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from wgpu_ep.dtypes import FLOATS
from wgpu_ep.expression import select
from wgpu_ep.lowering import Lowering, require, require_rank, require_shape, require_type
from wgpu_ep.ops.attend import KEY, QUERY, attend, scaled_score, split_heads
from wgpu_ep.ops.attention_heads import continued, require_heads, score_term
from wgpu_ep.ops.attention_mask import masked_score
from wgpu_ep.ops.float_matmul import float_matmul
from wgpu_ep.ops.kv_cache import extend_cache
from wgpu_ep.ops.qattention import self_attention
from wgpu_ep.registry import MICROSOFT, operator
from wgpu_ep.tensor import Tensor


@operator("Attention", MICROSOFT)
def attention(
    graph: Lowering,
    input: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: Literal[0] = 0,
) -> tuple[Tensor, Tensor | None]:
    require_rank("input", input, 3)
    require_rank("weights", weights, 2)
    width = weights.shape[1]
    widths = list(qkv_hidden_sizes) or [width // 3] * 3
    require(
        len(widths) == 3
        and sum(widths) == width
        and num_heads > 0
        and all(each > 0 and each % num_heads == 0 for each in widths),
        f"weights has {width} columns, which do not make three parts of {num_heads} heads",
    )
    qkv = _biased(graph, float_matmul(graph, input, weights, "project"), bias)
    causal, even = unidirectional == 1, widths[0] == widths[1] == widths[2]
    if even and attention_bias is None:
        return self_attention(
            graph,
            qkv,
            mask_index,
            past,
            heads=num_heads,
            causal=causal,
            scale=scale,
            fill=mask_filter_value,
        )

    require(past is None, "past cannot go with attention_bias or uneven qkv_hidden_sizes")
    q, k, v = (
        split_heads(graph, qkv.sliced(2, sum(widths[:part]), widths[part]), num_heads)
        for part in range(3)
    )
    out = _attend(graph, q, k, v, mask_index, attention_bias, 0, causal, scale, mask_filter_value)
    if not graph.wants(1):
        return out, None
    require(even, "a present output cannot go with uneven qkv_hidden_sizes")
    state = graph.reshape(qkv, (*qkv.shape[:2], 3, num_heads, q.shape[3])).sliced(2, 1, 2)
    return out, extend_cache(graph, None, state.transposed(2, 0, 3, 1, 4))


@operator("MultiHeadAttention", MICROSOFT)
def multi_head_attention(
    graph: Lowering,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> tuple[Tensor, Tensor, Tensor]:
    require_type("query", query, *FLOATS)
    parts = _unpacked(graph, query, key, value, num_heads)
    require_heads(parts[0], parts[1], parts[2], heads=num_heads)
    if bias is not None:
        widths = [num_heads * each.shape[3] for each in parts]
        require_shape("bias", bias, (sum(widths),))
        # Keys and values that arrive as heads were projected earlier, bias included.
        for part in range(1 if key is not None and key.rank == 4 else 3):
            tokens = parts[part].transposed(0, 2, 1, 3)
            own = graph.reshape(bias.sliced(0, sum(widths[:part]), widths[part]), tokens.shape[2:])
            parts[part] = _biased(graph, tokens, own, rank=2).transposed(0, 2, 1, 3)
    q, k, v = parts
    k, v, known = continued(graph, k, v, past_key, past_value)
    causal = unidirectional == 1
    out = _attend(
        graph, q, k, v, key_padding_mask, attention_bias, known, causal, scale, mask_filter_value
    )
    return out, k, v


def _unpacked(
    graph: Lowering, query: Tensor, key: Tensor | None, value: Tensor | None, heads: int
) -> list[Tensor]:
    """Query, key and value as [batch, heads, length, size], from any of the four layouts."""

    def members(name: str, packed: Tensor, count: int) -> list[Tensor]:
        require_rank(name, packed, 5)
        require_shape(name, packed, (*packed.shape[:2], heads, count, packed.shape[4]))
        return [packed.picked(3, member).transposed(0, 2, 1, 3) for member in range(count)]

    if key is None:
        require(value is None, "it has a value but no key")
        return members("query, without a key,", query, 3)
    require_rank("query", query, 3)
    q = split_heads(graph, query, heads)
    if value is None:
        return [q, *members("key, without a value,", key, 2)]
    require_rank("key", key, 3, 4)
    require_rank("value", value, key.rank)
    return [q, *(split_heads(graph, x, heads) if x.rank == 3 else x for x in (key, value))]


def _biased(graph: Lowering, x: Tensor, bias: Tensor | None, rank: int = 1) -> Tensor:
    if bias is None:
        return x
    require_type("bias", bias, x.dtype)
    require_shape("bias", bias, x.shape[-rank:])
    return graph.map(x.dtype, x.shape, x.at() + bias.broadcast(x.shape).at(), "project")


def _attend(
    graph: Lowering,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    attention_bias: Tensor | None,
    known: int,
    causal: bool,
    scale: float,
    fill: float,
) -> Tensor:
    """The merged heads, [batch, queries, heads * value size]. `known` keys come from the past."""
    require_heads(q, k, v, heads=q.shape[1])
    batch, heads, queries, head_size = q.shape
    keys = k.shape[2]
    score = scaled_score(scale, int(head_size))
    if attention_bias is not None:
        require_type("attention_bias", attention_bias, q.dtype)
        require_rank("attention_bias", attention_bias, 4)
        score += score_term(attention_bias, (batch, heads, queries, keys))
    square = causal and keys == known + queries
    masked, end = masked_score(graph, score, mask, (batch, queries, keys), causal=square, fill=fill)
    if causal and not square:
        # onnxruntime lets the last query see every key.
        visible = (QUERY + known >= KEY) | (QUERY + 1).equals(queries)
        masked = select(visible, masked, float(np.finfo(np.float32).min))
    out = attend(graph, q, k, v, masked, end_key=end)
    return graph.reshape(out, (batch, queries, heads * v.shape[3]))
