"""com.microsoft.GroupQueryAttention, with a float cache."""

from typing import Literal

import numpy as np

from wgpu_ep.dtypes import FLOAT16, FLOAT32, INT32, Array
from wgpu_ep.errors import InputError
from wgpu_ep.expression import Expr, Parameter, select
from wgpu_ep.lowering import Lowering, require, require_rank, require_shape, require_type
from wgpu_ep.ops.attend import BATCH, QUERY, attend, scaled_score, split_heads
from wgpu_ep.ops.kv_cache import extend_cache
from wgpu_ep.ops.rotary import rotate
from wgpu_ep.registry import MICROSOFT, operator
from wgpu_ep.tensor import Tensor, coordinates
from wgpu_ep.tracing import derive


@operator("GroupQueryAttention", MICROSOFT)
def group_query_attention(
    graph: Lowering,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    total_sequence_length: Tensor | None = None,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: Literal[-1, 0] = 0,
    qk_output: Literal[0] = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    if seqlens_k is None or total_sequence_length is None:
        raise InputError("it lacks seqlens_k or total_sequence_length")
    require_type("query", query, FLOAT32, FLOAT16)
    require_type("seqlens_k", seqlens_k, INT32)
    q, k, v = _heads(graph, query, key, value, num_heads, kv_num_heads)
    batch, _, length, head_size = k.shape
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    known = 0 if past_key is None else past_key.shape[-2]
    for name, past in (("past_key", past_key), ("past_value", past_value)):
        if past is not None:
            require_type(name, past, query.dtype)
            require_shape(name, past, (batch, kv_num_heads, known, head_size))
    require(seqlens_k.size == batch, f"seqlens_k has {seqlens_k.size} values, not {batch}")
    require(total_sequence_length.size == 1, "total_sequence_length must be one number")
    (total,) = graph.integers(total_sequence_length)
    lengths = graph.reshape(seqlens_k, (batch,))
    starts = graph.host(_first_positions, lengths, total, length, known, shape=(batch,))

    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise InputError("do_rotary needs cos_cache and sin_cache")
        if position_ids is None or position_ids.size != batch * length:
            require(position_ids is None, "position_ids must be [batch, length]")
            position_ids = graph.host(_positions, starts, length, shape=(batch, length))
        positions = graph.reshape(position_ids, (batch, length))
        q, k = (
            rotate(graph, x, cos_cache, sin_cache, positions, bool(rotary_interleaved))
            for x in (q, k)
        )

    appends = graph.host(_all_append, starts, known, shape=())
    if total == known + length and graph.integers(appends) == [1]:
        k, v = extend_cache(graph, past_key, k), extend_cache(graph, past_value, v)
    else:
        size = derive(max, known, total)
        k, v = (
            _place(graph, past, new, starts, size) for past, new in ((past_key, k), (past_value, v))
        )

    score = scaled_score(scale, int(head_size))
    if softcap > 0:
        cap = Parameter("f32", value=softcap)
        score = (score / cap).apply("precise_tanh({0})") * cap
    after = starts.element(BATCH).to("u32") + QUERY + 1
    first: Expr | None = None
    if local_window_size > 0:
        first = after.apply("max({0}, {1})", local_window_size) - local_window_size
    end = after.apply("min({0}, {1})", lengths.element(BATCH).to("u32") + 1)
    out = attend(graph, q, k, v, score, first_key=first, end_key=end, unattended=0.0)
    return graph.reshape(out, (batch, length, num_heads * head_size)), k, v


def _heads(
    graph: Lowering,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    heads: int,
    shared: int,
) -> tuple[Tensor, Tensor, Tensor]:
    require_rank("query", query, 3)
    require(heads > 0 and shared > 0, "num_heads and kv_num_heads must be positive")
    if key is None or value is None:
        require(key is value, "key and value go together")
        packed = split_heads(graph, query, heads + 2 * shared)
        keys, values = (packed.sliced(1, heads + at, shared) for at in (0, shared))
        return packed.sliced(1, 0, heads), keys, values
    q = split_heads(graph, query, heads)
    for name, tensor in (("key", key), ("value", value)):
        require_type(name, tensor, query.dtype)
        require_shape(name, tensor, (*query.shape[:2], shared * q.shape[3]))
    return q, split_heads(graph, key, shared), split_heads(graph, value, shared)


def _first_positions(seqlens_k: Array, total: int, length: int, known: int) -> Array:
    """Where each sequence's new tokens go. A first prompt starts at 0 and is right-padded."""
    starts = np.zeros_like(seqlens_k) if total == length else seqlens_k + 1 - length
    if ((seqlens_k < 0) | (seqlens_k >= total) | (starts < 0) | (starts > known)).any():
        raise InputError(
            f"seqlens_k {seqlens_k.tolist()} does not suit {length} new tokens, a past of {known} "
            f"and total_sequence_length {total}"
        )
    return starts


def _positions(starts: Array, length: int) -> Array:
    return starts[:, None] + np.arange(length, dtype=np.int32)


def _all_append(starts: Array, known: int) -> np.int32:
    return np.int32((starts == known).all())


def _place(graph: Lowering, past: Tensor | None, new: Tensor, starts: Tensor, size: int) -> Tensor:
    """A present in which each sequence has its own start: its past, the new tokens, then zeros."""
    shape = (*new.shape[:2], size, new.shape[3])
    batch, head, token, channel = coordinates(shape)
    start = starts.element(batch).to("u32")
    # Before the start, the difference wraps to a large number.
    offset = token - start
    value = select(offset < new.shape[2], new.element(batch, head, offset, channel), 0.0)
    if past is not None and past.shape[2] > 0:
        value = select(token < start, past.element(batch, head, token, channel), value)
    return graph.map(new.dtype, shape, value, "present-state")
