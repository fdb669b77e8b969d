"""Expression trees: the scalar arithmetic that a pass runs for each element.

A tree is a function of a few `Argument`s, most often the flat index of the element. Lowerings build
trees with Python's operators; fusion grafts one tree into another; `wgsl.py` prints them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from wgpu_ep.dtypes import Kind
from wgpu_ep.tracing import is_traced, same

if TYPE_CHECKING:
    from wgpu_ep.tensor import Storage

Operand: TypeAlias = "Expr | float"


def _operator(symbol: str, kind: Kind | None = None) -> Callable[[Expr, Operand], Expr]:
    def method(self: Expr, other: Operand) -> Expr:
        return Expr(kind or self.kind, f"{{0}} {symbol} {{1}}", (self, lift(other, self.kind)))

    return method


@dataclass(frozen=True, eq=False)
class Expr:
    """A WGSL fragment, in which `{0}`, `{1}`... stand for the operands."""

    kind: Kind
    code: str = ""
    operands: tuple[Expr, ...] = ()

    def __add__(self, other: Operand) -> Expr:
        return self if same(other, 0) else _operator("+")(self, other)

    def __mul__(self, other: Operand) -> Expr:
        return self if same(other, 1) else _operator("*")(self, other)

    def __floordiv__(self, other: Operand) -> Expr:
        """WGSL's integer division, which truncates."""
        return self if same(other, 1) else _operator("/")(self, other)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value on the host; use select")

    __sub__, __truediv__, __mod__ = _operator("-"), _operator("/"), _operator("%")
    __and__, __or__ = _operator("&"), _operator("|")
    __lt__, __le__ = _operator("<", "bool"), _operator("<=", "bool")
    __gt__, __ge__ = _operator(">", "bool"), _operator(">=", "bool")
    equals, differs = _operator("==", "bool"), _operator("!=", "bool")

    def __invert__(self) -> Expr:
        return self.apply("!{0}" if self.kind == "bool" else "~{0}")

    def call(self, function: str, *others: Operand, kind: Kind | None = None) -> Expr:
        """A WGSL function of this expression and others, as in `x.call("min", 6)`."""
        arguments = ", ".join(f"{{{position}}}" for position in range(1 + len(others)))
        return self.apply(f"{function}({arguments})", *others, kind=kind)

    def to(self, kind: Kind) -> Expr:
        return self if kind == self.kind else Expr(kind, kind + "({0})", (self,))

    def apply(self, code: str, *others: Operand, kind: Kind | None = None) -> Expr:
        """A fragment over this expression and others, as in `x.apply("min({0}, {1})", 6)`."""
        return Expr(kind or self.kind, code, (self, *(lift(other, self.kind) for other in others)))


@dataclass(frozen=True, eq=False)
class Argument(Expr):
    """A value that the template supplies. `code` is its name."""


@dataclass(frozen=True, eq=False)
class Literal(Expr):
    """A number written into the shader."""

    value: Any = 0


@dataclass(frozen=True, eq=False)
class Parameter(Expr):
    """A number passed as a uniform, so that another value needs no other shader."""

    value: Any = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Load(Expr):
    """The element of `storage` at the flat address `operands[0]`."""

    storage: Storage


@dataclass(frozen=True, eq=False, kw_only=True)
class Checked(Expr):
    """`operands[0]`. Where `operands[1]` is false, the fault `operands[2]` goes to `storage`."""

    storage: Storage


INDEX, ROW, COLUMN = (Argument("u32", name) for name in ("index", "row", "column"))
FLOAT_VALUE, INTEGER_VALUE = Argument("f32", "value"), Argument("i32", "value")


def lift(value: Operand, kind: Kind) -> Expr:
    if isinstance(value, Expr):
        return value
    if is_traced(value):
        return Parameter("u32" if kind == "u32" else "i32", value=value).to(kind)
    return Literal(kind, _spell(value, kind), value=value)


def _spell(value: float, kind: Kind) -> str:
    if kind == "bool":
        return "true" if value else "false"
    if kind == "f32":
        single = np.float32(value)
        # WGSL refuses an infinite or NaN constant, but not one that comes out of a function.
        finite = math.isfinite(single)
        return f"{float(single).hex()}f" if finite else f"from_bits({single.view(np.uint32)}u)"
    # Addresses wrap, which is how a negative stride works.
    return f"{int(value) % 2**32}u" if kind == "u32" else f"i32({int(value)})"


def select(condition: Expr, if_true: Expr, if_false: Operand) -> Expr:
    """Both sides are evaluated. That is safe, because a load cannot leave its buffer."""
    return if_true.apply("select({1}, {0}, {2})", if_false, condition)


def walk(root: Expr) -> Iterator[Expr]:
    """Each distinct node once, operands first."""
    seen: set[Expr] = set()
    stack = [(root, False)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.operands))


def substitute(root: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Rebuild a tree from the leaves up, replacing the nodes for which `rule` gives another."""
    rebuilt: dict[Expr, Expr] = {}
    for original in walk(root):
        operands = tuple(rebuilt[operand] for operand in original.operands)
        node = original if operands == original.operands else replace(original, operands=operands)
        replacement = rule(node)
        rebuilt[original] = node if replacement is None else replacement
    return rebuilt[root]
