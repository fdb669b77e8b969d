"""Elementwise operators. Each is a row: its NumPy function for the host, and its expression."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from wgpu_ep.dtypes import BOOL, FLOAT16, FLOAT32, DType, word_kind
from wgpu_ep.expression import Expr
from wgpu_ep.lowering import Lowering, require, require_shape, require_type
from wgpu_ep.registry import MICROSOFT, operator
from wgpu_ep.tensor import Tensor, broadcast_shapes


def elementwise(
    graph: Lowering,
    expression: Callable[..., Expr],
    host: Callable[..., Any] | None,
    *inputs: Tensor,
    dtype: DType | None = None,
) -> Tensor:
    """Broadcast the inputs and apply one function, on the host if that is where it belongs."""
    dtype = dtype or inputs[0].dtype
    shape = broadcast_shapes(*(each.shape for each in inputs))
    if host is not None and graph.prefers_host(dtype, shape, *inputs):
        return graph.rearrange(host, *inputs, dtype=dtype, shape=shape)
    value = expression(*(each.broadcast(shape).at() for each in inputs))
    return graph.map(dtype, shape, wrapped(value, dtype))


def wrapped(value: Expr, dtype: DType) -> Expr:
    """An integer narrower than a word, wrapped into its type's range."""
    spare = 32 - 8 * dtype.itemsize
    if dtype.kind not in "iu" or spare <= 0:
        return value
    return value.apply(f"({{0}} << {spare}u) >> {spare}u")


def gelu(x: Expr) -> Expr:
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("erf({0})") + 1.0)


def tanh_gelu(x: Expr) -> Expr:
    inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * 0.5 * (inner.apply("precise_tanh({0})") + 1.0)


def _arithmetic(name: str, host: Callable[..., Any], symbol: str) -> None:
    @operator(name, since=7)
    def lower(graph: Lowering, a: Tensor, b: Tensor) -> Tensor:
        require_type("the second input", b, a.dtype)

        def expression(x: Expr, y: Expr) -> Expr:
            value = x.apply(f"{{0}} {symbol} {{1}}", y)
            if a.dtype.itemsize < 8:
                return value
            estimate = x.to("f32").apply(f"{{0}} {symbol} {{1}}", y.to("f32"))
            close = (estimate - value.to("f32")).apply("abs({0})") < 2.0**30
            return graph.checked(value, close, "a result does not fit the GPU's 32-bit integers")

        return elementwise(graph, expression, host, a, b)


def _activation(name: str, code: str) -> None:
    @operator(name)
    def lower(graph: Lowering, x: Tensor) -> Tensor:
        require_type("the input", x, FLOAT32, FLOAT16)
        return elementwise(graph, lambda value: value.apply(code), None, x)


_arithmetic("Add", np.add, "+")
_arithmetic("Mul", np.multiply, "*")
_activation("Relu", "max_or_nan({0}, 0.0)")
_activation("Tanh", "precise_tanh({0})")


@operator("Cast", since=6)
def cast(
    graph: Lowering, input: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    """`saturate` and `round_mode` concern 8-bit floats only."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(to)
    if dtype == input.dtype:
        return input
    kind = word_kind(dtype)
    if graph.prefers_host(dtype, input.shape, input):
        return graph.rearrange(_cast_array, input, dtype, dtype=dtype, shape=input.shape)
    value = input.at()
    if dtype == BOOL:
        value = value.apply(
            "(bitcast<u32>({0}) << 1u) != 0u" if value.kind == "f32" else "bool({0})", kind="bool"
        )
    elif dtype == FLOAT16:
        value = value.to("f32").apply("round_to_half({0})")
    elif dtype.itemsize == 8 and value.kind != kind:
        least, most = (-(2.0**31), 2.0**31) if kind == "i32" else (-0.99, 2.0**32)
        inside = (value.to("f32") >= least) & (value.to("f32") < most)
        value = graph.checked(
            value.to(kind), inside, "a value does not fit the GPU's 32-bit integers"
        )
    else:
        value = wrapped((value.to("i32") if dtype.itemsize < 4 else value).to(kind), dtype)
    return graph.map(dtype, input.shape, value)


def _cast_array(array: Any, dtype: DType) -> Any:
    return array if array.dtype == object else array.astype(dtype)


def _biased(
    graph: Lowering, function: Callable[[Expr], Expr], x: Tensor, bias: Tensor | None
) -> Tensor:
    require_type("the input", x, FLOAT32, FLOAT16)
    if bias is None:
        return elementwise(graph, function, None, x)
    require(x.rank > 0, "the input is a scalar")
    require_type("bias", bias, x.dtype)
    require_shape("bias", bias, x.shape[-1:])
    return elementwise(graph, lambda value, shift: function(value + shift), None, x, bias)


@operator("BiasGelu", MICROSOFT)
def bias_gelu(graph: Lowering, x: Tensor, bias: Tensor) -> Tensor:
    return _biased(graph, gelu, x, bias)


@operator("FastGelu", MICROSOFT)
def fast_gelu(graph: Lowering, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return _biased(graph, tanh_gelu, x, bias)
