"""Operators that are an integer matmul and a rescaling, in onnxruntime's order of operations."""

import numpy as np

from wgpu_ep.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, Array
from wgpu_ep.expression import Expr, Parameter
from wgpu_ep.lowering import Lowering, require, require_shape, require_type
from wgpu_ep.ops.float_matmul import gemm_operands
from wgpu_ep.ops.integer_matmul import as_matrices, integer_matmul
from wgpu_ep.ops.quantization import dynamic_quantize_linear, saturated
from wgpu_ep.registry import MICROSOFT, operator
from wgpu_ep.tensor import Shape, Tensor, broadcast_shapes


@operator("MatMulIntegerToFloat", MICROSOFT)
def matmul_integer_to_float(
    graph: Lowering,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    require_type("a_scale", a_scale, FLOAT32, FLOAT16)
    require_type("b_scale", b_scale, a_scale.dtype)
    a, b, shape = as_matrices(a, b)
    sums = integer_matmul(graph, a, b, a_zero_point, b_zero_point)
    # onnxruntime takes a scale for each column from either input, and applies any other scale of
    # A after the bias.
    if a_scale.size != 1 and b_scale.size == 1 and a_scale.shape[-2:-1] in ((), (1,)):
        a_scale, b_scale = b_scale, a_scale
    left, right = (_spread(graph, scale, sums.shape) for scale in (a_scale, b_scale))
    late = a_scale.size != 1
    value = sums.at().to("f32") * (right if late else left * right)
    if bias is not None:
        require_type("bias", bias, a_scale.dtype)
        require_shape("bias", bias, b.shape[-1:])
        value += bias.broadcast(sums.shape).at()
    return graph.map(a_scale.dtype, shape, value * left if late else value)


@operator("DynamicQuantizeMatMul", MICROSOFT)
def dynamic_quantize_matmul(
    graph: Lowering,
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    steps, scale, zero_point = dynamic_quantize_linear(graph, a)
    return matmul_integer_to_float(graph, steps, b, scale, b_scale, zero_point, b_zero_point, bias)


@operator("QLinearMatMul", since=10)
def qlinear_matmul(
    graph: Lowering,
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    a, b, shape = as_matrices(a, b)
    sums = integer_matmul(graph, a, b, a_zero_point, b_zero_point)
    if a_scale.rank == 1:  # one for each row
        a_scale = a_scale.unsqueezed(1)
    y = requantized(graph, sums, a_scale, b_scale, y_scale, y_zero_point)
    return graph.reshape(y, shape)


@operator("QGemm", MICROSOFT)
def qgemm(
    graph: Lowering,
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require_shape("a_scale", a_scale, (), (1,))
    require((y_scale is None) == (y_zero_point is None), "y_scale and y_zero_point go together")
    a, b = gemm_operands(a, b, transA, transB)
    sums = with_bias(graph, integer_matmul(graph, a, b, a_zero_point, b_zero_point), c)
    if y_scale is not None and y_zero_point is not None:
        return requantized(graph, sums, a_scale, b_scale, y_scale, y_zero_point, alpha)
    factor = _factor(graph, alpha, a_scale, b_scale, graph.constant(1, FLOAT32))
    return graph.map(FLOAT32, sums.shape, sums.at().to("f32") * _spread(graph, factor, sums.shape))


def with_bias(graph: Lowering, sums: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return sums
    require_type("the bias", bias, INT32)
    return graph.map(INT32, sums.shape, sums.at() + bias.broadcast(sums.shape).at())


def requantized(
    graph: Lowering,
    sums: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    alpha: float = 1.0,
) -> Tensor:
    """Integer sums as bytes of another scale. The scales broadcast to the sums."""
    require_type("y_zero_point", y_zero_point, UINT8, INT8)
    require(y_scale.size == 1 and y_zero_point.size == 1, "y takes one scale and one zero point")
    factor = _spread(graph, _factor(graph, alpha, a_scale, b_scale, y_scale), sums.shape)
    steps = (sums.at().to("f32") * factor).apply("round({0})")
    value = saturated(steps, _spread(graph, y_zero_point, sums.shape), y_zero_point.dtype)
    return graph.map(y_zero_point.dtype, sums.shape, value, "quantize")


def _factor(graph: Lowering, alpha: float, *scales: Tensor) -> Tensor:
    """alpha * a_scale * b_scale / y_scale, rounded to float32 at each step."""
    for scale in scales:
        require_type("a scale", scale, FLOAT32, FLOAT16)
    shape = broadcast_shapes(*(scale.shape for scale in scales))
    if all(scale.is_on_host for scale in scales):
        return graph.host(_factor_on_host, alpha, *scales, shape=shape)
    left, right, divisor = (scale.broadcast(shape).at() for scale in scales)
    product = Parameter("f32", value=alpha) * left * right
    return graph.map(FLOAT32, shape, product.apply("exact_quotient({0}, {1})", divisor))


def _factor_on_host(alpha: float, *scales: Array) -> Array:
    left, right, divisor = (scale.astype(np.float32) for scale in scales)
    return np.float32(alpha) * left * right / divisor


def _spread(graph: Lowering, parameter: Tensor, shape: Shape) -> Expr:
    return (
        graph.reshape(parameter, ()) if parameter.size == 1 else parameter.broadcast(shape)
    ).at()
