"""The mask stage of onnxruntime's attention operators. It runs inside attend."""

from wgpu_ep.dtypes import INT32, Array
from wgpu_ep.errors import InputError
from wgpu_ep.expression import Expr, Parameter, select
from wgpu_ep.lowering import Lowering, require_type
from wgpu_ep.ops.attend import BATCH, KEY, QUERY
from wgpu_ep.tensor import Tensor, describe

_LOWEST = -3.4028234663852886e38
_NEGATIVE_END = "mask_index has a negative end position"


def masked_score(
    graph: Lowering,
    score: Expr,
    mask: Tensor | None,
    sizes: tuple[int, int, int],
    *,
    causal: bool,
    fill: float,
) -> tuple[Expr, Expr | None]:
    """The score with the mask's term added, and the end of the keys that a query can weigh.

    `sizes` is (batch, queries, keys). A masked key only has `fill` added, so it can regain weight
    and is never skipped.
    """
    _, queries, keys = sizes
    kept = None if mask is None else _kept(graph, mask, *sizes)
    term = None if kept is None else select(kept.apply("!{0}"), Parameter("f32", value=fill), 0.0)
    end = QUERY + Parameter("u32", value=keys - queries + 1) if causal else None
    if end is not None and term is not None and fill < _LOWEST / 2:
        # Future keys get the lowest float, which here is no lower than the fill: they count.
        term, end = select(end > KEY, term, _LOWEST), None
    return score if term is None else score + term, end


def _kept(graph: Lowering, mask: Tensor, batch: int, queries: int, keys: int) -> Expr | None:
    require_type("mask_index", mask, INT32)
    shape, position = mask.shape, KEY.to("i32")
    if mask.rank == 1 and shape[0] in (batch, 2 * batch, 3 * batch + 2):
        ends = mask.sliced(0, 0, batch)
        end = ends.element(BATCH)
        if mask.is_on_host:
            graph.check(_check_ends, ends)
        else:
            end = graph.checked(end, end >= 0, _NEGATIVE_END)
        if shape[0] != 2 * batch:
            return position < end
        return (position < end) & (position >= mask.sliced(0, batch, batch).element(BATCH))
    if mask.rank == 2 and shape == (batch, keys):
        return mask.element(BATCH, KEY) > 0
    if mask.rank == 2 and shape in ((batch, 1), (1, 1)):
        return None  # onnxruntime keeps every key, whatever the value
    if mask.rank == 3 and shape == (batch, queries, keys):
        return mask.element(BATCH, QUERY, KEY) > 0
    forms = [(batch,), (2 * batch,), (3 * batch + 2,), (batch, keys), (batch, queries, keys)]
    allowed = ", ".join(map(describe, forms))
    raise InputError(f"mask_index has shape {describe(shape)}, but must be one of {allowed}")


def _check_ends(ends: Array) -> None:
    if ends.min(initial=0) < 0:
        raise InputError(_NEGATIVE_END)
