"""Operators that read a shape or give another view of the same elements. None needs a pass."""

import math
from collections.abc import Sequence
from typing import Any

from wgpu_ep.dtypes import FLOAT32, INT64
from wgpu_ep.errors import ModelError
from wgpu_ep.lowering import Lowering, require, resolve_axis
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Tensor, describe
from wgpu_ep.tracing import derive, is_traced

_FAR = 2**31 - 1  # exporters write this or more for "to the end"


@operator("Constant")
def constant(
    graph: Lowering,
    *,
    value: Any = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Tensor:
    if value is not None:
        array = value.numpy()
        return graph.constant(array, array.dtype, key=graph.source)
    options = (
        (value_float, FLOAT32),
        (value_floats, FLOAT32),
        (value_int, INT64),
        (value_ints, INT64),
    )
    for numbers, dtype in options:
        if numbers is not None:
            return graph.constant(numbers, dtype)
    raise ModelError("it has no value")


@operator("Identity")
def identity(graph: Lowering, input: Tensor) -> Tensor:
    return input


@operator("Shape")
def shape_of(graph: Lowering, data: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    sizes = data.shape[start:end]
    return graph.from_sizes(sizes, INT64, (len(sizes),))


@operator("Reshape", since=5)
def reshape(graph: Lowering, data: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    wanted = graph.integers(shape)
    sizes = [
        data.shape[axis] if size == 0 and not allowzero else size
        for axis, size in enumerate(wanted)
    ]
    free = [axis for axis, size in enumerate(sizes) if size < 0]
    if len(free) == 1 and sizes[free[0]] == -1 and (known := -math.prod(sizes)) > 0:
        sizes[free.pop()] = data.size // known
    require(
        not free and math.prod(sizes) == data.size,
        f"shape {describe(data.shape)} cannot be reshaped to {describe(wanted)}",
    )
    return graph.reshape(data, sizes)


@operator("Transpose")
def transpose(graph: Lowering, data: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    axes = list(range(data.rank))
    require(perm is None or sorted(perm) == axes, f"perm {perm} does not suit rank {data.rank}")
    return data.transposed(*(axes[::-1] if perm is None else perm))


@operator("Unsqueeze")
def unsqueeze_by_attribute(graph: Lowering, data: Tensor, *, axes: Sequence[int]) -> Tensor:
    positions = sorted({resolve_axis(axis, data.rank + len(axes)) for axis in axes})
    require(len(positions) == len(axes), f"axes {describe(axes)} has a repeat")
    for axis in positions:
        data = data.unsqueezed(axis)
    return data


@operator("Unsqueeze", since=13)
def unsqueeze(graph: Lowering, data: Tensor, axes: Tensor) -> Tensor:
    return unsqueeze_by_attribute(graph, data, axes=graph.integers(axes))


@operator("Slice", since=10)
def slice_of(
    graph: Lowering,
    data: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    count = starts.size
    for start, end, axis, step in zip(
        graph.integers(starts),
        graph.integers(ends),
        range(count) if axes is None else graph.integers(axes),
        [1] * count if steps is None else map(int, graph.integers(steps)),
        strict=True,
    ):
        require(step != 0, "a step is 0")
        axis = resolve_axis(axis, data.rank)
        data = data.sliced(axis, *_window(start, end, step, data.shape[axis]), step)
    return data


def _window(start: int, end: int, step: int, size: int) -> tuple[int, int]:
    """The first position and the count. The usual case keeps its sizes free of clamps."""
    if step == 1:
        last = size if not is_traced(end) and end >= _FAR else end + size if end < 0 else end
        first = start + size if start < 0 else start
        if 0 <= first <= last <= size:
            return first, last - first
    return derive(_first, start, end, step, size), derive(_count, start, end, step, size)


def _positions(start: int, end: int, step: int, size: int) -> range:
    # Going backwards, ONNX clamps a start before the axis to 0 where Python gives nothing.
    return range(size)[max(start, -size) : end : step]


def _first(start: int, end: int, step: int, size: int) -> int:
    positions = _positions(start, end, step, size)
    return positions[0] if positions else 0


def _count(start: int, end: int, step: int, size: int) -> int:
    return len(_positions(start, end, step, size))
