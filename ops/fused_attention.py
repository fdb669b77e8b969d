"""The internal operator for attention that a model spells out in small nodes."""

import math
from collections.abc import Sequence
from functools import partial

from wgpu_ep.dtypes import BOOL, FLOATS, DType
from wgpu_ep.expression import FLOAT_VALUE, Expr, Parameter
from wgpu_ep.graph.rewrites.fused import INTERNAL
from wgpu_ep.lowering import Lowering
from wgpu_ep.ops.attend import attend
from wgpu_ep.ops.attention_heads import score_term, with_heads
from wgpu_ep.ops.control_flow import Body
from wgpu_ep.ops.elementwise import elementwise
from wgpu_ep.ops.fused import suits_kernel
from wgpu_ep.plan.copies import uncopied
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Shape, Tensor
from wgpu_ep.tracing import same

# What each step does, where {0} is the score. Where is listed by the input that the score is.
_STEPS = {
    "Add": "{0} + {1}",
    "Sub": "{0} - {1}",
    "Mul": "{0} * {1}",
    "Div": "{0} / {1}",
    "Max": "max_or_nan({0}, {1})",
    "Tanh": "precise_tanh({0})",
    "Where:1": "select({2}, {0}, {1})",
    "Where:2": "select({0}, {2}, {1})",
}


@operator("FusedAttention", INTERNAL)
def fused_attention(
    graph: Lowering,
    query: Tensor,
    query_factor: Tensor | None = None,
    key: Tensor | None = None,
    key_factor: Tensor | None = None,
    value: Tensor | None = None,
    *rest: Tensor,
    scalings: Sequence[str],
    steps: str,
    alpha: float,
    key_is_transposed: int,
    axis: int,
    zeroes_nan: int,
    plain: Body,
) -> Tensor:
    """`rest` starts with the other operands of the steps, in order."""
    assert key is not None and value is not None
    score = FLOAT_VALUE if alpha == 1 else FLOAT_VALUE * Parameter("f32", value=alpha)
    sides = []
    pairs = (query, query_factor), (key, key_factor)
    for scaling, (side, factor) in zip(scalings, pairs, strict=True):
        if factor is not None:
            if side.dtype not in FLOATS or factor.dtype != side.dtype:
                return plain()[0]
            if scaling == "Mul" and side.rank < factor.rank:
                side, factor = factor, side
            if factor.rank <= side.rank and factor.size == 1:
                score = _step(scaling, score, graph.reshape(factor, ()).at())
            else:
                side = elementwise(graph, partial(_step, scaling), None, side, factor)
        sides.append(side)
    query, key = sides
    if key_is_transposed and key.rank > 1:
        key = key.transposed(*range(key.rank - 2), -1, -2)
    if not _suits(query, key, value) or axis not in (-1, query.rank - 1):
        return plain()[0]

    shape = (*query.shape[:-1], key.shape[-2])
    terms = iter(rest)
    for step in steps.split():
        types = _operand_types(step)
        operands = [next(terms) for _ in types]
        for each, allowed in zip(operands, types, strict=True):
            if each.dtype not in allowed or not _broadcasts(each.shape, shape):
                return plain()[0]
        score = _step(step, score, *(score_term(each, shape) for each in operands))

    query = uncopied(with_heads(query))
    key, value = _sources(with_heads(key), with_heads(value), query.shape[0])
    unattended = 0.0 if zeroes_nan else math.nan
    out = attend(
        graph, query, key, value, score, unattended=unattended, zeroes_nan=bool(zeroes_nan)
    )
    return graph.reshape(out.transposed(0, 2, 1, 3), (*shape[:-1], value.shape[3]))


def _step(name: str, score: Expr, *operands: Expr) -> Expr:
    return score.apply(_STEPS.get(name) or _STEPS[name.partition(":")[0]], *operands)


def _operand_types(step: str) -> list[Sequence[DType]]:
    if step.startswith("Where"):
        return [(BOOL,), FLOATS]
    return [] if step.startswith("Tanh") else [FLOATS]


def _suits(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return (
        suits_kernel(query, key, value)
        and 2 <= query.rank == key.rank == value.rank <= 4
        and query.shape[-1] == key.shape[-1]
        and key.shape[-2] == value.shape[-2]
        and all(_broadcasts(each.shape[:-2], query.shape[:-2]) for each in (key, value))
    )


def _broadcasts(shape: Shape, target: Shape) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(same(a, 1) or a == b or a == 1 for a, b in pairs)


def _sources(key: Tensor, value: Tensor, batch: int) -> list[Tensor]:
    """Keys and values from before any copy, with each repeated head once if both repeat alike."""
    pair = [uncopied(each, repeating_axis=1) for each in (key, value)]
    if pair[0].shape[1] != pair[1].shape[1]:
        pair = [uncopied(key), uncopied(value)]
    heads = max(each.shape[1] for each in pair)
    return [each.broadcast((batch, heads, *each.shape[2:])) for each in pair]
