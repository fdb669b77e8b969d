"""Conversions between floats and quantized integers."""

from dataclasses import dataclass
from typing import Literal

from wgpu_ep.dtypes import FLOAT32, UINT8, UINT32
from wgpu_ep.expression import Expr
from wgpu_ep.lowering import Lowering, require, require_type, resolve_axis
from wgpu_ep.passes import FindRange, In, Out, Pass, Size
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Counters, Tensor, describe
from wgpu_ep.tracing import ceil_div, derive


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantize(Pass):
    template = "quantize"

    input: In  # f32 [size]
    bounds: In  # its range, as range.wgsl.jinja lays it out
    out: Out  # uint8 [size]
    scale: Out  # f32 []
    zero_point: Out  # uint8 []
    words: Size

    def views(self) -> dict[str, str]:
        return {"input": "vec4f"}

    def workgroups(self) -> int:
        # An empty tensor has a scale too.
        return derive(max, ceil_div(self.words, 1024), 1)


@operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(graph: Lowering, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    require_type("x", x, FLOAT32)
    x = graph.dense(x)
    bounds = Tensor.over(Counters(UINT32, 2), (2,))
    graph.emit(FindRange(input=x, range=bounds, size=x.size), "quantize")
    y, scale, zero_point = graph.new(UINT8, x.shape), graph.new(FLOAT32, ()), graph.new(UINT8, ())
    words = ceil_div(x.size, 4)
    step = Quantize(input=x, bounds=bounds, out=y, scale=scale, zero_point=zero_point, words=words)
    graph.emit(step, "quantize")
    return y, scale, zero_point


@operator("DequantizeLinear", since=10)
def dequantize_linear(
    graph: Lowering,
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: Literal[0] = 0,
) -> Tensor:
    require(x.dtype.kind in "iu", f"x is {x.dtype}, but must be an integer type")
    scale = _along(graph, "x_scale", x_scale, x, axis)
    zero = None if x_zero_point is None else _along(graph, "x_zero_point", x_zero_point, x, axis)
    return graph.map(x_scale.dtype, x.shape, dequantized(x.at(), scale, zero))


def dequantized(value: Expr, scale: Expr, zero_point: Expr | None) -> Expr:
    steps = value.to("i32") if zero_point is None else value.to("i32") - zero_point.to("i32")
    return steps.to("f32") * scale


def _along(graph: Lowering, name: str, parameter: Tensor, x: Tensor, axis: int) -> Expr:
    """A scale or zero point, for the tensor or for each position of an axis, at each element."""
    if parameter.size == 1:
        return graph.reshape(parameter, ()).at()
    axis = resolve_axis(axis, x.rank)
    require(
        parameter.shape == (x.shape[axis],),
        f"{name} has shape {describe(parameter.shape)}, but must be [{x.shape[axis]}]",
    )
    return (
        graph.reshape(parameter, (x.shape[axis], *[1] * (x.rank - axis - 1)))
        .broadcast(x.shape)
        .at()
    )
