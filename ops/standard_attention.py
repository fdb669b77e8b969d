"""ONNX's own Attention, which is another operator than onnxruntime's of that name."""

import math
from typing import Literal

from wgpu_ep.dtypes import BOOL, FLOATS, INT64
from wgpu_ep.expression import FLOAT_VALUE, Expr, Parameter, lift, select, substitute
from wgpu_ep.lowering import Lowering, require, require_rank, require_shape, require_type
from wgpu_ep.ops.attend import BATCH, HEAD, KEY, QUERY, attend, split_heads
from wgpu_ep.ops.attention_heads import continued, require_heads, score_term
from wgpu_ep.ops.float_matmul import float_matmul
from wgpu_ep.ops.softmax import softmax
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Shape, Tensor, coordinates


@operator("Attention", since=23)
def attention(
    graph: Lowering,
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    softmax_precision: Literal[1, 10, 11, 16] = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The softmax is in float32, whatever `softmax_precision` says."""
    require_type("Q", Q, *FLOATS)
    require_rank("Q", Q, 3, 4)
    require_rank("K", K, Q.rank)
    require_rank("V", V, Q.rank)
    require(min(left_window_size, right_window_size) >= -1, "a window size is below -1")
    counts = q_num_heads, kv_num_heads, kv_num_heads
    q, k, v = (
        split_heads(graph, x, heads) if x.rank == 3 else x
        for x, heads in zip((Q, K, V), counts, strict=True)
    )
    require_heads(q, k, v, heads=k.shape[1])
    k, v, known = continued(graph, k, v, past_key, past_value)
    shape = batch, heads, queries, keys = (*q.shape[:3], k.shape[2])

    factor = 1 / math.sqrt(int(q.shape[3])) if scale is None else scale
    masked = capped = scaled = FLOAT_VALUE * Parameter("f32", value=factor)
    if softcap > 0:
        cap = Parameter("f32", value=softcap)
        masked = capped = (scaled / cap).apply("precise_tanh({0})") * cap
    first, ends = lift(0, "i32"), [lift(keys, "i32")]
    if attn_mask is not None:
        masked, covered = _masked(graph, capped, attn_mask, shape, q)
        ends = [lift(covered, "i32")]
    position = QUERY.to("i32") + known  # of a query among the keys
    if nonpad_kv_seqlen is not None:
        require(past_key is None, "nonpad_kv_seqlen cannot go with a past")
        require_type("nonpad_kv_seqlen", nonpad_kv_seqlen, INT64)
        require_shape("nonpad_kv_seqlen", nonpad_kv_seqlen, (batch,))
        ends.append(nonpad_kv_seqlen.element(BATCH))
        position += ends[-1] - queries
    if is_causal or right_window_size >= 0:
        ends.append(position + _reach(0 if is_causal else right_window_size) + 1)
    if left_window_size >= 0:
        first = (position - _reach(left_window_size)).apply("max({0}, 0)")
    end = ends[0]
    for other in ends[1:]:
        end = other.apply("clamp({0}, 0, {1})", end)
    first, end = first.to("u32"), end.to("u32")

    out = attend(graph, q, k, v, masked, first_key=first, end_key=end, unattended=0.0)
    if Q.rank == 3:
        out = graph.reshape(out, (batch, queries, heads * v.shape[3]))
    else:
        out = out.transposed(0, 2, 1, 3)
    if not graph.wants(3):
        return out, k, v, None
    seen = select((first <= KEY) & (end > KEY), masked, -math.inf)
    scores = _scores(graph, q, k, (scaled, capped, seen, seen)[qk_matmul_output_mode])
    return out, k, v, _probabilities(graph, scores) if qk_matmul_output_mode == 3 else scores


def _reach(window: int) -> Expr:
    """A window size that cannot overflow when a position is added."""
    return Parameter("i32", value=min(window, 2**30))


def _masked(
    graph: Lowering, score: Expr, mask: Tensor, shape: Shape, query: Tensor
) -> tuple[Expr, int]:
    """The score under a mask, and how many keys the mask covers. It hides the rest."""
    require_type("attn_mask", mask, BOOL, query.dtype)
    covered = shape[3]
    if mask.rank and mask.shape[-1] < covered and (graph.source.opset > 23 or mask.shape[-1] != 1):
        covered = mask.shape[-1]
    term = score_term(mask, (*shape[:3], covered))
    return select(term, score, -math.inf) if mask.dtype == BOOL else score + term, covered


def _scores(graph: Lowering, q: Tensor, k: Tensor, score: Expr) -> Tensor:
    """The matrix that attend never stores."""
    batch, heads, queries, size = q.shape
    grouped = graph.reshape(q, (batch, k.shape[1], heads // k.shape[1] * queries, size))
    products = float_matmul(graph, grouped, k.transposed(0, 1, 3, 2), "attend")
    shape = (batch, heads, queries, k.shape[2])
    arguments: dict[Expr, Expr] = {FLOAT_VALUE: products.at()}
    arguments.update(zip((BATCH, HEAD, QUERY, KEY), coordinates(shape), strict=True))
    return graph.map(q.dtype, shape, substitute(score, arguments.get), "attend")


def _probabilities(graph: Lowering, scores: Tensor) -> Tensor:
    """A row that sees no key is zeros, where Softmax gives NaN."""
    weight = softmax(graph, scores).at()
    hidden = scores.at().apply("bitcast<u32>({0}) == 0xff800000u", kind="bool")
    return graph.map(scores.dtype, scores.shape, select(hidden, lift(0, "f32"), weight), "attend")
