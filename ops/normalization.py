"""Layer and RMS normalization, and their skip forms."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from wgpu_ep.dtypes import FLOAT32, FLOATS
from wgpu_ep.expression import FLOAT_VALUE, Expr
from wgpu_ep.lowering import Lowering, require_rank, require_shape, require_type, resolve_axis
from wgpu_ep.passes import CellFunction, Out, Real, RowProducer, Size
from wgpu_ep.registry import MICROSOFT, operator
from wgpu_ep.tensor import Tensor
from wgpu_ep.tracing import ceil_div


@dataclass(frozen=True, eq=False, kw_only=True)
class Normalize(RowProducer):
    template = "normalize"

    input: CellFunction  # f32 [rows, width]
    mean: Out | None  # f32 [rows]
    inverse_deviation: Out | None  # f32 [rows]
    rows: Size
    epsilon: Real
    width: int
    lanes: int
    centered: bool  # false for the RMS form

    def workgroups(self) -> int:
        return ceil_div(self.rows, max(64 // self.lanes, 1))


class Normalized(NamedTuple):
    out: Tensor
    mean: Tensor | None
    inverse_deviation: Tensor | None


def normalize(
    graph: Lowering,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *,
    axis: int = -1,
    centered: bool = True,
    statistics: bool = False,
) -> Normalized:
    """Normalize over the axes from `axis` on, then scale and shift."""
    require_type("the input", x, *FLOATS)
    axis = resolve_axis(axis, x.rank)
    width = int(math.prod(x.shape[axis:]))
    reduced = (*x.shape[:axis], *[1] * (x.rank - axis))
    mean, inverse = (graph.new(FLOAT32, reduced) if statistics else None for _ in range(2))
    value: Expr = FLOAT_VALUE
    if scale is not None:
        require_type("the scale", scale, *FLOATS)
        value *= scale.broadcast(x.shape).at()
    if bias is not None:
        require_type("the bias", bias, *FLOATS)
        value += bias.broadcast(x.shape).at()
    out = graph.new(x.dtype, x.shape)
    hardware_lanes = 16 if width <= 128 else 64 if width <= 2048 else 256
    step = Normalize(
        out=out,
        input=x.at(),
        epilogue=value,
        mean=mean,
        inverse_deviation=inverse,
        rows=math.prod(x.shape[:axis]) if width else 0,
        columns=width,
        epsilon=epsilon,
        width=max(width, 1),
        lanes=8 if graph.target.software else hardware_lanes,
        centered=centered,
    )
    graph.emit(step, "norm")
    return Normalized(out, mean, inverse)


@operator("LayerNormalization")
def layer_normalization(
    graph: Lowering,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Normalized:
    statistics = graph.wants(1) or graph.wants(2)
    return normalize(graph, x, scale, bias, epsilon, axis=axis, statistics=statistics)


@operator("RMSNormalization", since=23)
def rms_normalization(
    graph: Lowering,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Tensor:
    return normalize(graph, x, scale, None, epsilon, axis=axis, centered=False).out


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    graph: Lowering,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> tuple[Tensor, Tensor | None]:
    out, _, inverse_deviation = normalize(
        graph, x, scale, None, epsilon, axis=axis, centered=False, statistics=graph.wants(1)
    )
    return out, inverse_deviation


@operator("SkipLayerNormalization", MICROSOFT)
def skip_layer_normalization(
    graph: Lowering,
    input: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor | None, ...]:
    total = _with_skip(graph, input, skip, bias, gamma=gamma, beta=beta)
    statistics = graph.wants(1) or graph.wants(2)
    return *normalize(graph, total, gamma, beta, epsilon, statistics=statistics), total


@operator("SkipSimplifiedLayerNormalization", MICROSOFT)
def skip_simplified_layer_normalization(
    graph: Lowering,
    input: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor | None, ...]:
    total = _with_skip(graph, input, skip, bias, gamma=gamma)
    statistics = graph.wants(1) or graph.wants(2)
    result = normalize(graph, total, gamma, None, epsilon, centered=False, statistics=statistics)
    return *result, total


def _with_skip(
    graph: Lowering, input: Tensor, skip: Tensor, bias: Tensor | None, **vectors: Tensor | None
) -> Tensor:
    """input + skip + bias, once these and the named vectors are known to suit each other."""
    require_rank("input", input, 2, 3)
    require_type("input", input, *FLOATS)
    require_type("skip", skip, input.dtype)
    require_shape("skip", skip, input.shape, (1, *input.shape[-2:]), input.shape[-2:])
    for name, vector in (*vectors.items(), ("bias", bias)):
        if vector is not None:
            require_type(name, vector, *FLOATS)
            require_shape(name, vector, input.shape[-1:])
    value = input.at() + graph.reshape(skip, skip.shape[-input.rank :]).broadcast(input.shape).at()
    if bias is not None:
        value += bias.broadcast(input.shape).at()
    return graph.map(input.dtype, input.shape, value, "norm")
