"""What the elementwise operators share, and the casts."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from wgpu_ep.dtypes import BOOL, FLOAT16, Array, DType, word_kind
from wgpu_ep.errors import UnsupportedError
from wgpu_ep.expression import Expr
from wgpu_ep.lowering import Lowering
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Tensor, broadcast_shapes

TOO_WIDE = "a result does not fit the GPU's 32-bit integers"


def elementwise(
    graph: Lowering,
    expression: Callable[..., Expr],
    host: Callable[..., Any] | None,
    *inputs: Tensor,
    dtype: DType | None = None,
    sizes: Callable[..., Any] | None = None,
) -> Tensor:
    """Broadcast the inputs and apply one function, on the host if that is where it belongs.

    `sizes` is the function on traced sizes, for an operator that shape arithmetic uses.
    """
    dtype = dtype or inputs[0].dtype
    shape = broadcast_shapes(*(each.shape for each in inputs))
    if sizes is not None and dtype.kind in "ib" and graph.are_sizes(shape, *inputs):
        function = np.frompyfunc(sizes, len(inputs), 1)
        return graph.rearrange(function, *inputs, dtype=dtype, shape=shape)
    if host is not None and graph.prefers_host(dtype, shape, *inputs):
        return graph.host(typed, dtype, host, *inputs, shape=shape)
    value = expression(*(each.broadcast(shape).at() for each in inputs))
    return graph.map(dtype, shape, wrapped(value, dtype))


def typed(dtype: DType, function: Callable[..., Any], *arguments: Any) -> Array:
    """A host function's result in the operator's type, whatever NumPy promoted it to."""
    return np.asarray(function(*arguments)).astype(dtype, copy=False)


def wrapped(value: Expr, dtype: DType) -> Expr:
    """An integer narrower than a word, wrapped into its type's range."""
    spare = 32 - 8 * dtype.itemsize
    if dtype.kind not in "iu" or spare <= 0:
        return value
    return value.apply(f"({{0}} << {spare}u) >> {spare}u")


def is_wide(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8


def unwrapped(graph: Lowering, value: Expr, estimate: Expr) -> Expr:
    """A 64-bit result computed in 32 bits. If it wrapped, it is 2^32 from its float estimate."""
    return graph.checked(value, (estimate - value.to("f32")).call("abs") < 2.0**30, TOO_WIDE)


def is_nan(x: Expr) -> Expr:
    return x.call("is_nan", kind="bool")


def equal(x: Expr, y: Expr) -> Expr:
    return x.equals(y) & ~(is_nan(x) | is_nan(y)) if x.kind == "f32" else x.equals(y)


def greatest(x: Expr, y: Expr | float) -> Expr:
    return x.call("max_or_nan" if x.kind == "f32" else "max", y)


def least(x: Expr, y: Expr | float) -> Expr:
    return x.call("min_or_nan" if x.kind == "f32" else "min", y)


def gelu(x: Expr) -> Expr:
    return x * x.call("normal_cdf")


def tanh_gelu(x: Expr) -> Expr:
    inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * 0.5 * (inner.call("precise_tanh") + 1.0)


def converted(graph: Lowering, value: Expr, dtype: DType) -> Expr:
    kind = word_kind(dtype)
    if dtype == BOOL:
        code = "(bitcast<u32>({0}) << 1u) != 0u" if value.kind == "f32" else "bool({0})"
        return value.apply(code, kind="bool")
    if dtype == FLOAT16:
        return value.to("f32").call("round_to_half")
    if is_wide(dtype) and value.kind not in (kind, "bool"):
        if value.kind == "f32":
            low, high = (-(2.0**31), 2.0**31) if kind == "i32" else (-0.99, 2.0**32)
            inside = (value >= low) & (value < high) & ~is_nan(value)
        else:
            inside = value.to("i32") >= 0
        return graph.checked(value.to(kind), inside, TOO_WIDE)
    return wrapped((value.to("i32") if dtype.itemsize < 4 else value).to(kind), dtype)


def cast_to(graph: Lowering, input: Tensor, dtype: DType) -> Tensor:
    if dtype == input.dtype:
        return input
    # Uploading the result costs no more than uploading the integers, which might not fit.
    too_wide = is_wide(input.dtype) and input.is_on_host and input.is_dense
    on_host = too_wide or graph.prefers_host(dtype, input.shape, input)
    for each in (dtype, input.dtype):
        # Exporters compute some scales from sizes in float64, which the host can do.
        if not (on_host and each == np.float64):
            word_kind(each)
    if on_host and dtype.kind == "i" and dtype.itemsize >= 4:
        return graph.rearrange(_cast_array, input, dtype, dtype=dtype, shape=input.shape)
    if on_host:
        return graph.host(_cast_array, input, dtype, shape=input.shape)
    return graph.map(dtype, input.shape, converted(graph, input.at(), dtype))


def _cast_array(array: Array, dtype: DType) -> Array:
    return array if array.dtype == object else array.astype(dtype)


def element_type(number: int) -> DType:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(number)
    except KeyError:
        raise UnsupportedError(f"the element type {number} is unknown") from None


@operator("Cast", since=6)
def cast(
    graph: Lowering, input: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    """`saturate` and `round_mode` concern 8-bit floats only."""
    return cast_to(graph, input, element_type(to))


@operator("CastLike", since=15)
def cast_like(
    graph: Lowering,
    input: Tensor,
    target_type: Tensor,
    *,
    saturate: int = 1,
    round_mode: str = "up",
) -> Tensor:
    return cast_to(graph, input, target_type.dtype)


@operator("BitCast", since=26)
def bit_cast(graph: Lowering, input: Tensor, *, to: int) -> Tensor:
    dtype = element_type(to)
    if dtype.itemsize != input.dtype.itemsize or {dtype, input.dtype} & {FLOAT16, BOOL}:
        raise UnsupportedError(f"the GPU cannot read the bits of {input.dtype} as {dtype}")
    if is_wide(dtype) and is_wide(input.dtype):
        return cast_to(graph, input, dtype)
    kind = word_kind(dtype)
    value = input.at().call(f"bitcast<{kind}>", kind=kind)
    return graph.map(dtype, input.shape, wrapped(value, dtype))
