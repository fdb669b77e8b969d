"""Operators that read a shape or give another view of the same elements. None needs a pass."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

from wgpu_ep.dtypes import BOOL, FLOAT32, INT64, Array
from wgpu_ep.errors import ModelError, UnsupportedError
from wgpu_ep.lowering import (
    Lowering,
    count_elements,
    require,
    require_rank,
    resolve_axes,
    resolve_axis,
)
from wgpu_ep.ops.assembly import requested_shape
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Tensor, broadcast_shapes, describe
from wgpu_ep.tracing import ceil_div, derive, is_traced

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


@operator("Size")
def size_of(graph: Lowering, data: Tensor) -> Tensor:
    return graph.from_sizes([data.size], INT64, ())


@operator("Dropout", since=7)
def dropout_by_attribute(
    graph: Lowering, data: Tensor, *, ratio: float = 0.5
) -> tuple[Tensor, Tensor]:
    mask_type = BOOL if graph.source.opset >= 10 else data.dtype
    return data, graph.constant(1, mask_type).broadcast(data.shape)


@operator("Dropout", since=12)
def dropout(
    graph: Lowering,
    data: Tensor,
    ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    if training_mode is not None:
        graph.check(_check_nothing_dropped, 0.5 if ratio is None else ratio, training_mode)
    return dropout_by_attribute(graph, data)


def _check_nothing_dropped(ratio: Array | float, training_mode: Array) -> None:
    if training_mode and ratio:
        raise UnsupportedError("it drops elements at random, as in training")


@operator("Flatten")
def flatten(graph: Lowering, input: Tensor, *, axis: int = 1) -> Tensor:
    require(abs(axis) <= input.rank, f"axis {axis} is outside a tensor of rank {input.rank}")
    return graph.reshape(input, (math.prod(input.shape[:axis]), math.prod(input.shape[axis:])))


@operator("Expand", since=8)
def expand(graph: Lowering, input: Tensor, shape: Tensor) -> Tensor:
    sizes = broadcast_shapes(input.shape, requested_shape(graph, shape))
    count_elements(sizes)
    return input.broadcast(sizes)


@operator("Squeeze")
def squeeze_by_attribute(graph: Lowering, data: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    axes = axes or [axis for axis, size in enumerate(data.shape) if size == 1]
    for axis in sorted({resolve_axis(axis, data.rank) for axis in axes}, reverse=True):
        require(data.shape[axis] == 1, f"axis {axis} of {describe(data.shape)} is not of size 1")
        data = data.picked(axis, 0)
    return data


@operator("Squeeze", since=13)
def squeeze(graph: Lowering, data: Tensor, axes: Tensor | None = None) -> Tensor:
    return squeeze_by_attribute(graph, data, axes=() if axes is None else graph.integers(axes))


@operator("Split", since=2)
def split_by_attribute(
    graph: Lowering, input: Tensor, *, axis: int = 0, split: Sequence[int] = ()
) -> list[Tensor]:
    axis, count = resolve_axis(axis, input.rank), len(graph.source.outputs)
    size = input.shape[axis]
    lengths = split or [size // count] * count
    require(
        len(lengths) == count and sum(lengths) == size and all(each >= 0 for each in lengths),
        f"an axis of {size} cannot be split into {count} parts of {describe(lengths)}",
    )
    starts = itertools.accumulate(lengths, initial=0)
    return [input.sliced(axis, *window) for window in zip(starts, lengths, strict=False)]


@operator("Split", since=13)
def split(
    graph: Lowering,
    input: Tensor,
    split: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[Tensor]:
    lengths = [] if split is None else graph.integers(split)
    if num_outputs is not None and not lengths:
        require(num_outputs == len(graph.source.outputs), "num_outputs is not its output count")
        size = input.shape[resolve_axis(axis, input.rank)]
        most = ceil_div(size, num_outputs)
        lengths = [*[most] * (num_outputs - 1), size - most * (num_outputs - 1)]
    return split_by_attribute(graph, input, axis=axis, split=lengths)


@operator("DepthToSpace")
def depth_to_space(
    graph: Lowering, input: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Tensor:
    require_rank("the input", input, 4)
    batch, channels, height, width = input.shape
    block = blocksize
    require(block > 0 and channels % block**2 == 0, f"blocksize {block} does not suit the channels")
    depth = channels // block**2
    inner = (block, block, depth) if mode == "DCR" else (depth, block, block)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    blocks = graph.reshape(input, (batch, *inner, height, width)).transposed(*order)
    return graph.reshape(blocks, (batch, depth, height * block, width * block))


@operator("SpaceToDepth")
def space_to_depth(
    graph: Lowering, input: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Tensor:
    require_rank("the input", input, 4)
    batch, channels, height, width = input.shape
    block = blocksize
    require(
        block > 0 and height % block == 0 and width % block == 0,
        f"blocksize {block} does not divide shape {describe(input.shape)}",
    )
    rows, columns = height // block, width // block
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = graph.reshape(input, (batch, channels, rows, block, columns, block)).transposed(*order)
    return graph.reshape(blocks, (batch, channels * block**2, rows, columns))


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
    for axis in sorted(resolve_axes(axes, data.rank + len(axes))):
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
