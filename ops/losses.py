"""The two classification losses."""

from typing import Literal, TypeAlias

from wgpu_ep.dtypes import FLOATS, INT32, INT64
from wgpu_ep.expression import INDEX, lift, select
from wgpu_ep.lowering import Lowering, require, require_shape, require_type
from wgpu_ep.ops.folds import fold_rows
from wgpu_ep.ops.softmax import softmax
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Tensor, describe

Summary: TypeAlias = Literal["none", "sum", "mean"]


def _classes_last(name: str, scores: Tensor) -> Tensor:
    require_type(name, scores, *FLOATS)
    require(scores.rank >= 2, f"{name} has shape {describe(scores.shape)}, with no classes")
    return scores.moved(1, scores.rank - 1)


@operator("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood(
    graph: Lowering,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Summary = "mean",
) -> Tensor:
    rows, classes = _classes_last("input", input), input.shape[1]
    require_type("target", target, INT32, INT64)
    require_shape("target", target, rows.shape[:-1])
    label, counted = target.at(), lift(True, "bool")
    if ignore_index is not None and -(2**31) <= ignore_index < 2**31:
        counted = label.differs(ignore_index)
    position = select(counted, label, 0).to("u32")
    message = f"{graph.name_of(target)} holds a class that is out of range"
    position = graph.checked(position, position < classes, message)
    share = lift(1, "f32")
    if weight is not None:
        require_type("weight", weight, input.dtype)
        require_shape("weight", weight, (classes,))
        share = weight.at(position)
    loss = select(counted, rows.at(INDEX * classes + position) * share * -1, 0)
    if reduction == "none":
        return graph.map(input.dtype, target.shape, loss)
    total = fold_rows(graph, "sum", loss, (), target.size).at()
    if reduction == "mean":
        total /= fold_rows(graph, "sum", select(counted, share, 0), (), target.size).at()
    return graph.map(input.dtype, (), total)


@operator("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy(
    graph: Lowering,
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Summary = "mean",
) -> tuple[Tensor, Tensor]:
    rows = softmax(graph, _classes_last("scores", scores), logarithm=True)
    log_prob = rows.moved(scores.rank - 1, 1)
    loss = negative_log_likelihood(
        graph, log_prob, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss, log_prob
