"""Sizes that remember how they were computed, so that one plan serves many shapes.

A graph is lowered once, with concrete sizes. Each free dimension is a `Traced` that acts like an
int and records its arithmetic on a `Tape`. Whenever Python looks at the value (a comparison,
`range`, a hash), the tape gains a guard. Replaying the tape on other inputs then either gives every
size of the plan in microseconds, or fails a guard, and the graph is lowered again.

Lowerings annotate sizes as plain `int`; they need not know which ones are traced.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, cast


class Step(NamedTuple):
    slot: int
    function: Callable[..., Any]
    arguments: tuple[int, ...]


class _GuardFailed(Exception):
    pass


def _expect(actual: object, expected: object) -> None:
    if actual != expected:
        raise _GuardFailed


def _dimension(shapes: Sequence[Sequence[int]], position: int, axis: int) -> int:
    return shapes[position][axis]


def _product(*factors: int) -> int:
    return math.prod(factors)


class Tape:
    """A straight-line host program. Every value has a slot; equal steps share one."""

    SHAPES, ARRAYS = 0, 1

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.values: list[Any] = [[array.shape for array in arrays], arrays]
        # Slots that depend on the contents of the inputs, and not on their shapes alone.
        self.volatile: set[int] = {self.ARRAYS}
        self._steps: list[Step] = []
        self._required: set[int] = set()
        self._known: dict[Hashable, int] = {}

    def literal(self, value: Any, key: Hashable = None) -> int:
        known: Any = ("literal", type(value), value if key is None else key)
        if known not in self._known:
            self._known[known] = len(self.values)
            self.values.append(value)
        return self._known[known]

    def slot_of(self, value: Any) -> int:
        return value.slot if isinstance(value, Traced) else self.literal(value)

    def apply(self, function: Callable[..., Any], *arguments: int) -> int:
        key = (function, arguments)
        if key not in self._known:
            value = function(*(self.values[argument] for argument in arguments))
            slot = self._known[key] = len(self.values)
            self.values.append(value)
            self._steps.append(Step(slot, function, arguments))
            if not self.volatile.isdisjoint(arguments):
                self.volatile.add(slot)
        return self._known[key]

    def require(self, function: Callable[..., Any], *arguments: int) -> None:
        """Add a step that runs for the exception it may raise."""
        self._required.add(self.apply(function, *arguments))

    def guard(self, slot: int) -> Any:
        """The value in a slot. The plan holds only while it stays the same."""
        self.require(_expect, slot, self.literal(self.values[slot]))
        return self.values[slot]

    def integer(self, function: Callable[..., Any], *arguments: int) -> int:
        return cast(int, Traced(self, 1, (self.apply(function, *arguments),)))

    def dimension(self, position: int, axis: int) -> int:
        return self.integer(_dimension, self.SHAPES, self.literal(position), self.literal(axis))

    def finish(self, wanted: Iterable[int]) -> Recording:
        live = self._required | set(wanted)
        steps = []
        for step in reversed(self._steps):
            if step.slot in live:
                live.update(step.arguments)
                steps.append(step)
        literals = live - {step.slot for step in steps} - {self.SHAPES, self.ARRAYS}
        values = [value if slot in literals else None for slot, value in enumerate(self.values)]
        return Recording(values, steps[::-1], self.volatile)


class Recording:
    """A finished tape. Steps that depend on shapes alone are skipped while the shapes repeat."""

    def __init__(self, literals: list[Any], steps: list[Step], volatile: set[int]) -> None:
        self._last = literals
        self._steps = [(step.slot, step.function, _picker(step.arguments)) for step in steps]
        self._volatile_steps = [step for step in self._steps if step[0] in volatile]

    def replay(self, arrays: Sequence[Any]) -> list[Any] | None:
        """The value of every slot for these inputs, or None if the plan does not hold for them."""
        shapes = [array.shape for array in arrays]
        values = self._last.copy()
        repeated = shapes == values[Tape.SHAPES]
        values[Tape.SHAPES], values[Tape.ARRAYS] = shapes, arrays
        try:
            for slot, function, pick in self._volatile_steps if repeated else self._steps:
                values[slot] = function(*pick(values))
        except Exception:
            # A failed check counts as a failed guard: lowering again raises it under a node's name.
            return None
        if not repeated:
            self._last = values.copy()
            for slot in (Tape.ARRAYS, *(step[0] for step in self._volatile_steps)):
                self._last[slot] = None
        return values


def _picker(slots: tuple[int, ...]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _arithmetic(function: Callable[[int, int], int], reflected: bool = False) -> Any:
    def method(self: Traced, other: Any) -> Any:
        if not _is_integer(other):
            return NotImplemented
        operands = self.slot, self.tape.slot_of(_plain(other))
        return self.tape.integer(function, *(operands[::-1] if reflected else operands))

    return method


def _comparison(function: Callable[[int, int], bool]) -> Any:
    def method(self: Traced, other: Any) -> Any:
        if not _is_integer(other):
            return NotImplemented
        if same(self, other):
            return function(0, 0)
        tape = self.tape
        return tape.guard(tape.apply(function, self.slot, tape.slot_of(_plain(other))))

    return method


class Traced:
    """`coefficient` times the values in the slots `factors`.

    Keeping products apart lets `batch * length * 768 // (batch * length)` be the plain int 768,
    and lets equal strides be recognised without a guard.
    """

    __slots__ = ("coefficient", "factors", "tape")

    def __init__(self, tape: Tape, coefficient: int, factors: tuple[int, ...]) -> None:
        self.tape, self.coefficient, self.factors = tape, coefficient, factors

    @property
    def slot(self) -> int:
        if self.coefficient == 1 and len(self.factors) == 1:
            return self.factors[0]
        slots = list(self.factors)
        if self.coefficient != 1:
            slots.append(self.tape.literal(self.coefficient))
        return self.tape.apply(operator.mul if len(slots) == 2 else _product, *slots)

    def _monomial(self, coefficient: int, factors: Iterable[int]) -> Any:
        factors = tuple(sorted(factors))
        return Traced(self.tape, coefficient, factors) if factors and coefficient else coefficient

    def _exact_quotient(self, divisor: Any) -> Any:
        coefficient, factors = _terms(divisor)
        mine, theirs = Counter(self.factors), Counter(factors)
        if coefficient == 0 or self.coefficient % coefficient or theirs - mine:
            return None
        return self._monomial(self.coefficient // coefficient, (mine - theirs).elements())

    def __mul__(self, other: Any) -> Any:
        if not _is_integer(other):
            return NotImplemented
        coefficient, factors = _terms(other)
        return self._monomial(self.coefficient * coefficient, self.factors + factors)

    def __add__(self, other: Any) -> Any:
        if same(other, 0):
            return self
        if isinstance(other, Traced) and other.factors == self.factors:
            return self._monomial(self.coefficient + other.coefficient, self.factors)
        return self._add(other)

    def __floordiv__(self, other: Any) -> Any:
        quotient = self._exact_quotient(other) if _is_integer(other) else None
        return self._divide(other) if quotient is None else quotient

    def __mod__(self, other: Any) -> Any:
        exact = _is_integer(other) and self._exact_quotient(other) is not None
        return 0 if exact else self._remainder(other)

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other if _is_integer(other) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __index__(self) -> int:
        return int(self.tape.guard(self.slot))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __repr__(self) -> str:
        return str(peek(cast(int, self)))

    __rmul__, __radd__ = __mul__, __add__
    _add = _arithmetic(operator.add)
    _divide, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)
    _remainder, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


def _is_integer(value: object) -> bool:
    return hasattr(value, "__index__") and getattr(value, "ndim", 0) == 0


def _plain(value: Any) -> Any:
    return value if isinstance(value, Traced) else int(value)


def _terms(value: Any) -> tuple[int, tuple[int, ...]]:
    return (value.coefficient, value.factors) if isinstance(value, Traced) else (int(value), ())


def is_traced(size: object) -> bool:
    return isinstance(size, Traced)


def same(first: object, second: object) -> bool:
    """Whether two sizes are equal for every input. Unlike `==`, this adds no guard."""
    return _is_integer(first) and _is_integer(second) and _terms(first) == _terms(second)


def peek(size: int) -> int:
    """The present value, with no guard: only for choices that are right at any size."""
    return int(size.tape.values[size.slot]) if isinstance(size, Traced) else size


def derive(function: Callable[..., int], *sizes: int) -> int:
    """`function(*sizes)`, recomputed on each replay and not guarded: `derive(min, a, b)`."""
    for size in sizes:
        if isinstance(size, Traced):
            return size.tape.integer(function, *map(size.tape.slot_of, sizes))
    return function(*sizes)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
