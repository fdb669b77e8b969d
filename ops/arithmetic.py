"""Arithmetic, comparisons and logic. A row has a function for the GPU, for NumPy and for sizes."""

import functools
import operator as python
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from wgpu_ep.dtypes import BOOL, FLOATS, INT32, INT64, INTEGERS, NUMBERS, Array, DType
from wgpu_ep.errors import UnsupportedError
from wgpu_ep.expression import Expr, lift, select
from wgpu_ep.lowering import Lowering, require, require_type
from wgpu_ep.ops.elementwise import (
    TOO_WIDE,
    elementwise,
    equal,
    greatest,
    is_nan,
    is_wide,
    least,
    typed,
    unwrapped,
)
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Tensor, broadcast_shapes
from wgpu_ep.tracing import derive

_BY_ZERO = "an integer is divided by zero"


@dataclass(frozen=True)
class Row:
    device: Callable[..., Expr]
    host: Callable[..., Any]
    sizes: Callable[..., Any] | None = None
    takes: tuple[DType, ...] = NUMBERS
    gives: DType | None = None
    grows: bool = False  # a 64-bit result may not fit where its operands do
    divides: bool = False

    def __call__(self, graph: Lowering, *inputs: Tensor) -> Tensor:
        dtype = inputs[0].dtype
        if dtype != np.float64:
            require_type("the first input", inputs[0], *self.takes)
        for other in inputs[1:]:
            require_type("the second input", other, dtype)
        divides = self.divides and dtype.kind != "f"
        if divides and inputs[1].is_on_host:
            graph.check(_check_divisor, inputs[1])

        def expression(*operands: Expr) -> Expr:
            value = self.device(*operands)
            if divides and not inputs[1].is_on_host:
                value = graph.checked(value, operands[1].differs(0), _BY_ZERO)
            if self.grows and is_wide(dtype):
                return unwrapped(graph, value, self.device(*(x.to("f32") for x in operands)))
            return value

        return elementwise(
            graph, expression, self.host, *inputs, dtype=self.gives, sizes=self.sizes
        )


def _check_divisor(divisor: Array) -> None:
    require(bool(divisor.all()), _BY_ZERO)


def _divide(x: Expr, y: Expr) -> Expr:
    # A quotient that is an ulp short of a whole number would be floored or cast to the wrong one.
    return x.call("exact_quotient", y) if x.kind == "f32" else x // y


def divide_arrays(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _divide_sizes(a: int, b: int) -> int:
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


def _remainder(x: Expr, y: Expr) -> Expr:
    """With the sign of the dividend. Some drivers get WGSL's % wrong for negative integers."""
    return x.call("precise_fmod", y) if x.kind == "f32" else x - x // y * y


def _modulo(x: Expr, y: Expr) -> Expr:
    """With the sign of the divisor."""
    rest = _remainder(x, y)
    value = select(rest.differs(0) & (rest < 0).differs(y < 0), rest + y, rest)
    return (
        select(rest.equals(0), value.call("with_sign_of", y), value) if x.kind == "f32" else value
    )


def _negate(x: Expr) -> Expr:
    return lift(0, x.kind) - x if x.kind == "u32" else x.apply("-{0}")


def _sign(x: Expr) -> Expr:
    value = (x > 0).to(x.kind) - (x < 0).to(x.kind)
    return select(is_nan(x), x, value) if x.kind == "f32" else value


def _ordered(compare: Callable[[Any, Any], Any]) -> Row:
    def device(x: Expr, y: Expr) -> Expr:
        # Compilers turn !(x < y) into x >= y, as if there were no NaN.
        value: Expr = compare(x, y)
        return value & ~(is_nan(x) | is_nan(y)) if x.kind == "f32" else value

    return Row(device, compare, gives=BOOL)


ADD = Row(python.add, np.add, python.add, grows=True)
MULTIPLY = Row(python.mul, np.multiply, python.mul, grows=True)
DIVIDE = Row(_divide, divide_arrays, _divide_sizes, grows=True, divides=True)
MAXIMUM = Row(greatest, np.maximum, functools.partial(derive, max))
MINIMUM = Row(least, np.minimum, functools.partial(derive, min))
_REMAINDER = Row(_remainder, np.fmod, divides=True)
_MODULO = Row(_modulo, np.mod, python.mod, divides=True)

_UNARY = {
    "Abs": Row(lambda x: x.call("abs"), np.abs, grows=True),
    "Neg": Row(_negate, np.negative, python.neg, grows=True),
    "Not": Row(python.invert, np.logical_not, takes=(BOOL,)),
    "Sign": Row(_sign, np.sign),
}
_BINARY = {
    "Add": ADD,
    "And": Row(python.and_, np.logical_and, takes=(BOOL,)),
    "BitwiseAnd": Row(python.and_, np.bitwise_and, takes=INTEGERS),
    "BitwiseOr": Row(python.or_, np.bitwise_or, takes=INTEGERS),
    "BitwiseXor": Row(lambda x, y: x.apply("{0} ^ {1}", y), np.bitwise_xor, takes=INTEGERS),
    "Div": DIVIDE,
    # Exporters test sizes against -1. The guard on that always holds, and keeps the sizes traced.
    "Equal": Row(equal, np.equal, python.eq, takes=(*NUMBERS, BOOL), gives=BOOL),
    "Greater": _ordered(python.gt),
    "GreaterOrEqual": _ordered(python.ge),
    "Less": _ordered(python.lt),
    "LessOrEqual": _ordered(python.le),
    "Mul": MULTIPLY,
    "Or": Row(python.or_, np.logical_or, takes=(BOOL,)),
    "Sub": Row(python.sub, np.subtract, python.sub, grows=True),
    "Xor": Row(Expr.differs, np.logical_xor, takes=(BOOL,)),
}
_VARIADIC = {"Max": MAXIMUM, "Min": MINIMUM, "Sum": ADD}


def _fold(row: Row, graph: Lowering, first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(functools.partial(row, graph), others, first)


def _register(name: str, row: Row) -> None:
    if name in _UNARY:
        operator(name)(lambda graph, x: row(graph, x))
    elif name in _BINARY:
        operator(name, since=7)(lambda graph, a, b: row(graph, a, b))
    else:
        operator(name, since=6)(functools.partial(_fold, row))


for _name, _row in (_UNARY | _BINARY | _VARIADIC).items():
    _register(_name, _row)


@operator("Mean", since=6)
def mean(graph: Lowering, first: Tensor, *others: Tensor) -> Tensor:
    count = graph.constant(1 + len(others), first.dtype)
    return DIVIDE(graph, _fold(ADD, graph, first, *others), count)


@operator("Mod", since=10)
def mod(graph: Lowering, a: Tensor, b: Tensor, *, fmod: Literal[0, 1] = 0) -> Tensor:
    return (_REMAINDER if fmod else _MODULO)(graph, a, b)


@operator("Clip", since=11)
def clip(
    graph: Lowering, input: Tensor, min: Tensor | None = None, max: Tensor | None = None
) -> Tensor:
    for row, bound in ((MAXIMUM, min), (MINIMUM, max)):
        if bound is not None:
            require(bound.size == 1, "min and max must be scalars")
            input = row(graph, input, graph.reshape(bound, ()))
    return input


@operator("Clip", since=6)
def clip_by_attributes(
    graph: Lowering, input: Tensor, *, min: float | None = None, max: float | None = None
) -> Tensor:
    bounds = (None if each is None else graph.constant(each, input.dtype) for each in (min, max))
    return clip(graph, input, *bounds)


@operator("Where", since=9)
def where(graph: Lowering, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    require_type("condition", condition, BOOL)
    require_type("the third input", y, x.dtype)
    return elementwise(graph, select, np.where, condition, x, y, dtype=x.dtype, sizes=_choose)


def _choose(condition: bool, x: int, y: int) -> int:
    return x if condition else y


@operator("Pow", since=7)
def power(graph: Lowering, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype != np.float64:
        require_type("the base", x, *FLOATS, INT32, INT64)
    known = graph.value(y)
    exponent = known.item() if known is not None and known.size == 1 else None

    if x.dtype.kind == "i" and y.dtype.kind == "f":
        # An integer is truncated from the real power, which only float64 gets right.
        if x.is_on_host and y.is_on_host:
            shape = broadcast_shapes(x.shape, y.shape)
            return graph.host(typed, x.dtype, _power_arrays, x, y, shape=shape)
        if exponent is None or not (exponent.is_integer() and abs(exponent) < 2**31):
            raise UnsupportedError("it raises an integer to a power that may not be whole")

    def expression(base: Expr, power: Expr) -> Expr:
        if base.kind == "f32" and exponent in (2, 3):
            return base * base if exponent == 2 else base * base * base
        real = base.to("f32").call("precise_pow", power.to("f32"))
        if base.kind == "f32":
            return real
        whole = base.call("precise_whole_pow", power.to("i32"))
        return unwrapped(graph, whole, real) if is_wide(x.dtype) else whole

    return elementwise(graph, expression, _power_arrays, x, y)


def _power_arrays(x: Array, y: Array) -> Any:
    real = np.power(x.astype(np.float64), y)
    if "f" in (x.dtype.kind, y.dtype.kind):
        return real
    return np.where(y < 0, real.astype(x.dtype), np.power(x, np.abs(y).astype(x.dtype)))


@operator("BitwiseNot", since=18)
def bitwise_not(graph: Lowering, x: Tensor) -> Tensor:
    if x.dtype == np.uint64 and not graph.prefers_host(x.dtype, x.shape, x):
        raise UnsupportedError(TOO_WIDE)
    return Row(python.invert, np.invert, takes=INTEGERS)(graph, x)


@operator("BitShift", since=11)
def bit_shift(
    graph: Lowering, x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]
) -> Tensor:
    def shift(value: Expr, by: Expr) -> Expr:
        # WGSL takes the count modulo 32, where ONNX shifts every bit out.
        count = by.to("u32")
        if direction == "RIGHT":
            shifted = value.apply("{0} >> {1}", count.call("min", 31))
            return shifted if value.kind == "i32" else select(count < 32, shifted, 0)
        shifted = select(count < 32, value.apply("{0} << {1}", count), 0)
        if not is_wide(x.dtype):
            return shifted
        kept = shifted.apply("{0} >> {1}", count).equals(value) | (count >= 64)
        return graph.checked(shifted, kept, TOO_WIDE)

    host = np.left_shift if direction == "LEFT" else np.right_shift
    return Row(shift, host, takes=INTEGERS)(graph, x, y)
