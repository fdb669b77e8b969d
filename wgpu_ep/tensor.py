"""What a lowering knows of a tensor: its type, its shape and where its elements lie.

A tensor is a strided view of a storage, as in NumPy, so Reshape, Transpose, Slice and Expand cost
nothing until a pass needs the elements in order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from wgpu_ep.dtypes import BOOL, Array, DType, device_dtype, word_kind
from wgpu_ep.errors import InputError
from wgpu_ep.expression import INDEX, Expr, Load, Parameter, lift
from wgpu_ep.tracing import is_traced, same

Shape: TypeAlias = tuple[int, ...]


@dataclass(eq=False)
class Storage:
    """A run of elements. Unless it is one of the kinds below, a pass writes it on the device."""

    dtype: DType
    size: int

    @property
    def nbytes(self) -> int:
        return self.size * device_dtype(self.dtype).itemsize


@dataclass(eq=False)
class Constant(Storage):
    """Known at load, and uploaded once."""

    array: Array


@dataclass(eq=False)
class HostValue(Storage):
    """An array on the tape, uploaded on each run if a pass reads it."""

    slot: int
    # Set for a short list of sizes, such as the output of Shape: the sizes themselves.
    sizes: Array | None = None


@dataclass(eq=False)
class Counters(Storage):
    """A few words that are zero when a run starts, for passes to update atomically."""


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if same(size, 1):
                continue
            if same(result[axis], 1) or (result[axis] != size and result[axis] == 1):
                result[axis] = size
            elif result[axis] != size and size != 1:
                raise InputError(f"shapes {' and '.join(map(describe, shapes))} do not broadcast")
    return tuple(result)


def describe(shape: Sequence[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


@dataclass(frozen=True, eq=False)
class Tensor:
    storage: Storage
    shape: Shape
    strides: Shape  # in elements
    offset: int = 0

    @staticmethod
    def over(storage: Storage, shape: Sequence[int]) -> Tensor:
        return Tensor(storage, tuple(shape), dense_strides(shape))

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether element i lies at address i."""
        runs = self._runs()
        return same(self.offset, 0) and len(runs) <= 1 and all(same(step, 1) for _, step in runs)

    @property
    def is_whole(self) -> bool:
        return self.is_dense and self.size == self.storage.size

    @property
    def is_on_host(self) -> bool:
        return isinstance(self.storage, Constant | HostValue)

    @property
    def has_fixed_layout(self) -> bool:
        return not any(map(is_traced, (*self.shape, *self.strides, self.offset)))

    @property
    def is_constant(self) -> bool:
        return isinstance(self.storage, Constant) and self.has_fixed_layout

    def _runs(self) -> list[tuple[int, int]]:
        """(length, stride) of each stretch of axes that steps evenly, innermost first."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if same(size, 1):
                continue
            if runs and same(stride, runs[-1][0] * runs[-1][1]):
                runs[-1] = (runs[-1][0] * size, runs[-1][1])
            else:
                runs.append((size, stride))
        return runs

    def reshaped(self, shape: Sequence[int]) -> Tensor | None:
        """A view of the same elements in another shape, if the strides allow one."""
        if self.is_dense:
            return Tensor.over(self.storage, shape)
        runs, strides, covered = self._runs(), [], 1
        for size in shape[::-1]:
            if not runs and not same(size, 1):
                return None
            strides.append(runs[0][1] * covered if runs else 0)
            covered *= size
            if runs and same(covered, runs[0][0]):
                runs, covered = runs[1:], 1
        return None if runs else replace(self, shape=tuple(shape), strides=tuple(strides[::-1]))

    def transposed(self, *axes: int) -> Tensor:
        shape, strides = (tuple(old[axis] for axis in axes) for old in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def moved(self, source: int, destination: int) -> Tensor:
        """The view with one axis at another position."""
        axes = [axis for axis in range(self.rank) if axis != source]
        return self.transposed(*axes[:destination], source, *axes[destination:])

    def flipped(self, axis: int) -> Tensor:
        return self.sliced(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def sliced(self, axis: int, start: int, length: int, step: int = 1) -> Tensor:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        offset = self.offset + start * self.strides[axis]
        return Tensor(self.storage, tuple(shape), tuple(strides), offset)

    def picked(self, axis: int, position: int) -> Tensor:
        """The view at one position of an axis, without that axis."""
        others = [other for other in range(self.rank) if other != axis]
        return self.sliced(axis, position, 1).transposed(*others)

    def unsqueezed(self, axis: int) -> Tensor:
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return replace(self, shape=shape, strides=(*self.strides[:axis], 0, *self.strides[axis:]))

    def broadcast(self, shape: Sequence[int]) -> Tensor:
        added = len(shape) - self.rank
        pairs = list(zip(self.shape, shape[max(added, 0) :], strict=False))
        kept = [not same(old, 1) and old == new for old, new in pairs]
        if added < 0 or any(
            not keep and old != 1 for keep, old in zip(kept, self.shape, strict=True)
        ):
            raise InputError(
                f"shape {describe(self.shape)} does not broadcast to {describe(shape)}"
            )
        # Strides made from the new sizes let evenly stepping axes be recognised as such.
        own = [new if keep else 1 for keep, (_, new) in zip(kept, pairs, strict=True)]
        strides = dense_strides(own) if self.is_dense else self.strides
        strides = tuple(stride if keep else 0 for keep, stride in zip(kept, strides, strict=True))
        return Tensor(self.storage, tuple(shape), (0,) * added + strides, self.offset)

    def address(self, index: Expr = INDEX) -> Expr:
        """Where the element with this row-major index lies."""
        terms, inner, runs = [], 1, self._runs()
        for position, (length, stride) in enumerate(runs, 1):
            if same(length, 0):
                break
            if not same(stride, 0):
                steps = index // inner
                terms.append((steps if position == len(runs) else steps % length) * stride)
            inner *= length
        return self._offset_by(terms)

    def at(self, index: Expr = INDEX) -> Expr:
        """The element with this row-major index."""
        return self.load(self.address(index))

    def element(self, *coordinates: Expr) -> Expr:
        axes = zip(coordinates, self.shape, self.strides, strict=True)
        terms = [at * step for at, size, step in axes if not same(size, 1) and not same(step, 0)]
        return self.load(self._offset_by(terms))

    def _offset_by(self, terms: list[Expr]) -> Expr:
        return sum(terms[1:], terms[0]) + self.offset if terms else lift(self.offset, "u32")

    def load(self, address: Expr) -> Expr:
        storage, kind = self.storage, word_kind(self.dtype)
        word: Expr
        if isinstance(storage, Constant) and storage.size == 1:
            word = Parameter(kind, value=storage.array.reshape(()))
        else:
            word = Load(kind, operands=(address,), storage=storage)
        return word.to("bool") if self.dtype == BOOL else word


def row_major(positions: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """The index of the element at these coordinates."""
    terms = [at * stride for at, stride in zip(positions, dense_strides(shape), strict=True)]
    return sum(terms[1:], terms[0]) if terms else lift(0, "u32")


def coordinates(shape: Sequence[int], index: Expr = INDEX) -> list[Expr]:
    """The position along each axis of the element with this row-major index."""
    if any(same(size, 0) for size in shape):
        return [index] * len(shape)
    steps = [index // stride for stride in dense_strides(shape)]
    return steps[:1] + [step % size for step, size in zip(steps[1:], shape[1:], strict=True)]
