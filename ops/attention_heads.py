"""What the float attention operators share. Tensors are [batch, heads, length, size]."""

from wgpu_ep.expression import Expr
from wgpu_ep.lowering import Lowering, require, require_rank, require_shape, require_type
from wgpu_ep.ops.attend import BATCH, HEAD, KEY, QUERY
from wgpu_ep.ops.kv_cache import extend_cache
from wgpu_ep.tensor import Shape, Tensor


def require_heads(query: Tensor, key: Tensor, value: Tensor, heads: int) -> None:
    """Check that key and value have this many heads, and fit the query and each other."""
    require_type("the key", key, query.dtype)
    require_type("the value", value, query.dtype)
    require(heads > 0 and query.shape[3] > 0 and value.shape[3] > 0, "its heads are empty")
    require_shape("the key, in heads,", key, (query.shape[0], heads, key.shape[2], query.shape[3]))
    require_shape("the value, in heads,", value, (*key.shape[:3], value.shape[3]))


def continued(
    graph: Lowering, key: Tensor, value: Tensor, past_key: Tensor | None, past_value: Tensor | None
) -> tuple[Tensor, Tensor, int]:
    """The present key and value, which are outputs 1 and 2, and the length of the past."""
    if past_key is None or past_value is None:
        require(past_key is past_value, "past_key and past_value go together")
        return key, value, 0
    require_rank("past_key", past_key, 4)
    known = past_key.shape[2]
    for name, past, new in (("past_key", past_key, key), ("past_value", past_value, value)):
        require_type(name, past, new.dtype)
        require_shape(name, past, (*new.shape[:2], known, new.shape[3]))
    return extend_cache(graph, past_key, key), extend_cache(graph, past_value, value), known


def with_heads(tensor: Tensor) -> Tensor:
    """One matrix, or a batch of them, as a batch with one head."""
    while tensor.rank < 4:
        tensor = tensor.unsqueezed(tensor.rank - 2)
    return tensor


def score_term(tensor: Tensor, shape: Shape) -> Expr:
    """The element that meets each score, of a tensor that broadcasts to the scores' shape."""
    return with_heads(tensor.broadcast(shape)).element(BATCH, HEAD, QUERY, KEY)
