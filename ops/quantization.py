"""Conversions between floats and quantized integers."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx

from wgpu_ep.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT32, DType, word_kind
from wgpu_ep.expression import Expr
from wgpu_ep.lowering import Lowering, require, require_shape, require_type, resolve_axis
from wgpu_ep.passes import FindRange, In, Out, Pass, Size
from wgpu_ep.registry import MICROSOFT, operator
from wgpu_ep.tensor import Counters, Shape, Tensor, coordinates
from wgpu_ep.tracing import ceil_div, derive

_NARROW_INTEGERS = ("int2", "uint2", "int4", "uint4")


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


@operator("QuantizeLinear", since=10)
@operator("QuantizeLinear", MICROSOFT)
def quantize_linear(
    graph: Lowering,
    x: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 2, 3, 4, 5] = 0,
    precision: Literal[0, 1] = 0,
    saturate: int = 1,
) -> Tensor:
    """The division is in float32, as onnxruntime's is. `saturate` concerns 8-bit floats only."""
    require_type("x", x, FLOAT32, FLOAT16, INT32)
    dtype = _named_type(output_dtype, UINT8 if y_zero_point is None else y_zero_point.dtype)
    word_kind(dtype)
    require(dtype.kind in "iu" and dtype.itemsize <= 2, f"the output cannot be of type {dtype}")
    scale = _along(graph, "y_scale", y_scale, x.shape, axis, block_size)
    zero = None
    if y_zero_point is not None:
        require_type("y_zero_point", y_zero_point, dtype)
        zero = _along(graph, "y_zero_point", y_zero_point, x.shape, axis, block_size)
    steps = x.at().to("f32").apply("rounded_quotient({0}, {1})", scale.to("f32"))
    return graph.map(dtype, x.shape, saturated(steps, zero, dtype), "quantize")


@operator("DequantizeLinear", since=10)
@operator("DequantizeLinear", MICROSOFT)
def dequantize_linear(
    graph: Lowering,
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 1, 10] = 0,
) -> Tensor:
    zero = None
    if x_zero_point is not None:
        require_type("x_zero_point", x_zero_point, x.dtype)
        zero_point = _in_bytes(graph, x_zero_point)
        zero = _along(graph, "x_zero_point", zero_point, x.shape, axis, block_size)
    x = _in_bytes(graph, x)
    word_kind(x.dtype)
    require(x.dtype.kind in "iu", f"x is {x.dtype}, but must be an integer type")
    require_type("x_scale", x_scale, FLOAT32, FLOAT16)
    scale = _along(graph, "x_scale", x_scale, x.shape, axis, block_size)
    dtype = _named_type(output_dtype, x_scale.dtype)
    return graph.map(dtype, x.shape, dequantized(x.at(), scale, zero))


def dequantized(value: Expr, scale: Expr, zero_point: Expr | None) -> Expr:
    steps = value.to("i32") if zero_point is None else value.to("i32") - zero_point.to("i32")
    return steps.to("f32") * scale


def saturated(steps: Expr, zero_point: Expr | None, dtype: DType) -> Expr:
    """A whole number of steps, as a float, moved by the zero point and clamped into `dtype`."""
    limits = np.iinfo(dtype)
    moved = steps if zero_point is None else steps + zero_point.to("f32")
    return moved.apply("clamp({0}, {1}, {2})", limits.min, limits.max).to("i32")


def _named_type(number: int, default: DType) -> DType:
    return onnx.helper.tensor_dtype_to_np_dtype(number) if number else default


def _in_bytes(graph: Lowering, x: Tensor) -> Tensor:
    """The GPU has no integer narrower than a byte, so such a weight is widened as it loads."""
    if x.dtype.name not in _NARROW_INTEGERS:
        return x
    return graph.host(np.ndarray.astype, x, INT8, shape=x.shape)


def _along(
    graph: Lowering, name: str, parameter: Tensor, shape: Shape, axis: int, block_size: int
) -> Expr:
    """A scale or zero point at each element: the tensor's, its position's or its block's."""
    require(block_size >= 0, f"block_size is {block_size}, but must not be negative")
    if parameter.size == 1:
        return graph.reshape(parameter, ()).at()
    axis = resolve_axis(axis, len(shape))
    if not block_size:
        require_shape(name, parameter, (shape[axis],))
        trailing = [1] * (len(shape) - axis - 1)
        return graph.reshape(parameter, (shape[axis], *trailing)).broadcast(shape).at()
    positions = coordinates(shape)
    blocks = ceil_div(shape[axis], block_size)
    require_shape(name, parameter, (*shape[:axis], blocks, *shape[axis + 1 :]))
    positions[axis] //= block_size
    return parameter.element(*positions)
