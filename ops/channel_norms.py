"""Normalizations other than over the last axes: by batch, instance, group, length and neighbour."""

import math
from collections.abc import Sequence
from typing import Literal

from wgpu_ep.dtypes import FLOATS
from wgpu_ep.expression import COLUMN, ROW, Expr, lift, select
from wgpu_ep.lowering import Lowering, require, require_shape, require_type, resolve_axes
from wgpu_ep.ops.elementwise import equal
from wgpu_ep.ops.folds import fold_rows
from wgpu_ep.ops.reductions import L1, L2, MEAN, with_axes
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Shape, Tensor, coordinates, describe


def _require_channels(x: Tensor) -> None:
    require_type("the input", x, *FLOATS)
    require(x.rank >= 2, f"the input has shape {describe(x.shape)}, with no channels")


def _along_axis_1(name: str, vector: Tensor, shape: Shape) -> Expr:
    require_type(name, vector, *FLOATS)
    require_shape(name, vector, shape[1:2])
    return with_axes(vector, range(1, len(shape) - 1)).broadcast(shape).at()


def _spread(statistic: Tensor, axes: Sequence[int], shape: Shape) -> Expr:
    return with_axes(statistic, axes).broadcast(shape).at()


def _moments(graph: Lowering, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Expr]:
    """The mean and variance over some axes, and x less its mean."""
    mean = MEAN(graph, x, axes)
    centered = x.at() - _spread(mean, axes, x.shape)
    return mean, MEAN(graph, graph.map(x.dtype, x.shape, centered * centered), axes), centered


def _standardized(graph: Lowering, x: Tensor, axes: Sequence[int], epsilon: float) -> Expr:
    _, variance, centered = _moments(graph, x, axes)
    return centered * (_spread(variance, axes, x.shape) + epsilon).call("inverseSqrt")


def _affine(
    graph: Lowering, x: Tensor, value: Expr, scale: Tensor, bias: Tensor, shape: Shape
) -> Tensor:
    value = value * _along_axis_1("scale", scale, shape) + _along_axis_1("the bias", bias, shape)
    return graph.map(x.dtype, x.shape, value, "norm")


@operator("BatchNormalization", since=9)
def batch_normalization(
    graph: Lowering,
    x: Tensor,
    scale: Tensor,
    b: Tensor,
    input_mean: Tensor,
    input_var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Tensor]:
    _require_channels(x)
    centered = x.at() - _along_axis_1("input_mean", input_mean, x.shape)
    variance, running = _along_axis_1("input_var", input_var, x.shape), []
    if training_mode:
        *current, centered = _moments(graph, x, [0, *range(2, x.rank)])
        variance = _along_axis_1("the variance", current[1], x.shape)
        for old, new in zip((input_mean, input_var), current, strict=True):
            blend = old.at() * momentum + new.at() * (1 - momentum)
            running.append(graph.map(old.dtype, old.shape, blend))
    value = centered * (variance + epsilon).call("inverseSqrt")
    return [_affine(graph, x, value, scale, b, x.shape), *running]


@operator("InstanceNormalization", since=6)
def instance_normalization(
    graph: Lowering, input: Tensor, scale: Tensor, b: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    _require_channels(input)
    value = _standardized(graph, input, range(2, input.rank), epsilon)
    return _affine(graph, input, value, scale, b, input.shape)


@operator("GroupNormalization", since=18)
def group_normalization(
    graph: Lowering,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Tensor:
    _require_channels(x)
    require(
        num_groups > 0 and x.shape[1] % num_groups == 0,
        f"{x.shape[1]} channels do not make {num_groups} groups",
    )
    groups = graph.reshape(x, (x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups))
    # Before opset 21, scale and bias have an element for each group and not for each channel.
    shape = groups.shape if graph.source.opset < 21 else x.shape
    return _affine(graph, x, _standardized(graph, groups, [2], epsilon), scale, bias, shape)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    graph: Lowering, x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    require_type("the input", x, *FLOATS)
    axes = resolve_axes(axes or range(x.rank), x.rank)
    _, variance, centered = _moments(graph, x, axes)
    deviation = _spread(variance, axes, x.shape).call("sqrt") + epsilon
    return graph.map(x.dtype, x.shape, centered / deviation, "norm")


@operator("LpNormalization")
def lp_normalization(
    graph: Lowering, input: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2
) -> Tensor:
    require_type("the input", input, *FLOATS)
    axes = resolve_axes([axis], input.rank)
    length = _spread((L1 if p == 1 else L2)(graph, input, axes), axes, input.shape)
    value = select(~equal(length, lift(0, "f32")), input.at() / length, 0)
    return graph.map(input.dtype, input.shape, value, "norm")


@operator("LRN")
def local_response_normalization(
    graph: Lowering,
    x: Tensor,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Tensor:
    _require_channels(x)
    require(size > 0, f"size is {size}, but must be positive")
    channels, inner = x.shape[1], math.prod(x.shape[2:])
    image, channel, place = coordinates((x.shape[0], channels, inner), ROW)
    neighbour = channel + COLUMN - (size - 1) // 2
    value = x.at((image * channels + neighbour.call("min", channels - 1)) * inner + place)
    squares = fold_rows(graph, "sum", select(neighbour < channels, value * value, 0), x.shape, size)
    factor = (squares.at() * (alpha / size) + bias).call("precise_pow", -beta)
    return graph.map(x.dtype, x.shape, x.at() * factor, "norm")
