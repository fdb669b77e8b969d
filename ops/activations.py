"""Functions of one float. Each is a row: an expression, and NumPy's name for it if it has one."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from wgpu_ep.dtypes import BOOL, FLOATS, NUMBERS, DType
from wgpu_ep.expression import Expr, select
from wgpu_ep.lowering import Lowering, require, require_shape, require_support, require_type
from wgpu_ep.ops.elementwise import elementwise, gelu, greatest, is_nan, least, tanh_gelu
from wgpu_ep.registry import MICROSOFT, operator, with_attributes_of
from wgpu_ep.tensor import Tensor


def _row(
    name: str,
    function: Callable[..., Expr],
    host: Callable[..., Any] | None = None,
    *,
    domain: str = "",
    since: int = 1,
    takes: tuple[DType, ...] = FLOATS,
    gives: DType | None = None,
) -> None:
    """The keyword parameters of `function` are the operator's attributes."""

    def lower(graph: Lowering, x: Tensor, **attributes: Any) -> Tensor:
        if x.dtype != np.float64:
            require_support(x, *takes)
        return elementwise(graph, lambda value: function(value, **attributes), host, x, dtype=gives)

    operator(name, domain, since)(with_attributes_of(function, lower))


def _calling(function: str) -> Callable[[Expr], Expr]:
    return lambda x: x.call(function)


def sigmoid(x: Expr) -> Expr:
    return x.call("precise_sigmoid")


def _below_zero(x: Expr, value: Expr) -> Expr:
    return select(x < 0, value, x)


def _elu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return _below_zero(x, x.call("precise_expm1") * alpha)


def _hard_sigmoid(x: Expr, *, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return least(greatest(x * alpha + beta, 0), 1)


def _gelu(x: Expr, *, approximate: Literal["none", "tanh"] = "none") -> Expr:
    return gelu(x) if approximate == "none" else tanh_gelu(x)


def _swish(x: Expr, *, alpha: float = 1.0) -> Expr:
    return x * sigmoid(x * alpha)


def _shrink(x: Expr, *, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    return select(x < -lambd, x + bias, select(x > lambd, x - bias, 0))


def _is_infinite(x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    bits = x.call("bitcast<u32>", kind="u32")
    negative, positive = bits.equals(0xFF800000), bits.equals(0x7F800000)
    return (negative & bool(detect_negative)) | (positive & bool(detect_positive))


for _name, _function, _host in (
    ("Acos", "precise_acos", np.arccos),
    ("Acosh", "precise_acosh", np.arccosh),
    ("Asin", "precise_asin", np.arcsin),
    ("Asinh", "precise_asinh", np.arcsinh),
    ("Atan", "precise_atan", np.arctan),
    ("Atanh", "precise_atanh", np.arctanh),
    ("Ceil", "ceil", np.ceil),
    ("Cos", "precise_cos", np.cos),
    ("Cosh", "precise_cosh", np.cosh),
    ("Erf", "erf", np.vectorize(math.erf, [float])),
    ("Exp", "precise_exp", np.exp),
    ("Expm1", "precise_expm1", np.expm1),
    ("Floor", "floor", np.floor),
    ("Log", "precise_log", np.log),
    ("Log1p", "precise_log1p", np.log1p),
    ("Round", "round", np.round),
    ("Sigmoid", "precise_sigmoid", None),
    ("Sin", "precise_sin", np.sin),
    ("Sinh", "precise_sinh", np.sinh),
    ("Softplus", "precise_softplus", None),
    ("Sqrt", "sqrt", np.sqrt),
    ("Tan", "precise_tan", np.tan),
    ("Tanh", "precise_tanh", np.tanh),
):
    _row(_name, _calling(_function), _host)

_row("Celu", lambda x, *, alpha=1.0: _below_zero(x, (x / alpha).call("precise_expm1") * alpha))
_row("Elu", _elu)
_row("Gelu", _gelu, since=20)
_row("Gelu", gelu, domain=MICROSOFT)
_row("HardSigmoid", _hard_sigmoid)
_row("HardSwish", lambda x: x * _hard_sigmoid(x, alpha=1 / 6))
_row("IsInf", _is_infinite, gives=BOOL)
_row("IsNaN", is_nan, np.isnan, gives=BOOL)
_row("LeakyRelu", lambda x, *, alpha=0.01: _below_zero(x, x * alpha))
_row("Mish", lambda x: x * x.call("precise_softplus").call("precise_tanh"))
_row("QuickGelu", lambda x, *, alpha=1.702: _swish(x, alpha=alpha), domain=MICROSOFT)
_row("Reciprocal", lambda x: x.apply("exact_quotient(1.0, {0})"), np.reciprocal)
_row("Relu", lambda x: greatest(x, 0), lambda x: np.maximum(x, 0), takes=NUMBERS)
_row("Selu", lambda x, *, alpha=1.6732632, gamma=1.050701: _elu(x, alpha=alpha) * gamma, since=6)
_row("Shrink", _shrink)
_row("Softsign", lambda x: x / (x.call("abs") + 1.0))
_row("Swish", _swish, since=24)
_row("ThresholdedRelu", lambda x, *, alpha=1.0: select(x > alpha, x, 0))


def _gated(name: str, function: Callable[..., Expr], since: int) -> None:
    def lower(graph: Lowering, a: Tensor, b: Tensor, **attributes: Any) -> Tensor:
        require_type("the first input", a, *FLOATS)
        require_type("the second input", b, a.dtype)
        return elementwise(graph, lambda x, y: function(x, **attributes) * y, None, a, b)

    operator(name, since=since)(with_attributes_of(function, lower))


_gated("SwiGLU", _swish, 28)
_gated("GeGLU", _gelu, 29)


@operator("PRelu", since=7)
def prelu(graph: Lowering, x: Tensor, slope: Tensor) -> Tensor:
    require_support(x, *FLOATS)
    require_type("slope", slope, x.dtype)
    return elementwise(graph, lambda v, s: _below_zero(v, v * s), None, x, slope.broadcast(x.shape))


def _biased(
    graph: Lowering, function: Callable[[Expr], Expr], x: Tensor, bias: Tensor | None
) -> Tensor:
    require_type("the input", x, *FLOATS)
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
