"""Operators that choose elements by their values, or by a rule for each line."""

import math
from typing import Any, Literal

import numpy as np

from wgpu_ep.dtypes import BOOL, INT32, INT64, NUMBERS, Array
from wgpu_ep.errors import UnsupportedError
from wgpu_ep.expression import COLUMN, ROW, Expr, lift, select
from wgpu_ep.lowering import Lowering, require, require_shape, require_type, resolve_axis
from wgpu_ep.ops.elementwise import is_nan
from wgpu_ep.ops.folds import fold_rows
from wgpu_ep.ops.indexing import checked_position, gather
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Tensor, coordinates, describe

_MOST_RANKED = 4096  # every pair in a line is compared


@operator("TopK", since=10)
def top_k(
    graph: Lowering, x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    """The result is always sorted. Equal elements keep their order, and NaN is the greatest."""
    require_type("the input", x, *NUMBERS)
    axis, last, count = resolve_axis(axis, x.rank), x.rank - 1, graph.integer(k)
    lines, length = x.moved(axis, last), x.shape[axis]
    require(0 <= count <= length, f"k is {count}, but the axis has {length} elements")
    if length > _MOST_RANKED:
        raise UnsupportedError(f"its axis has {length} elements, and the most is {_MOST_RANKED}")
    line_count, shape = math.prod(lines.shape[:-1]), (*lines.shape[:-1], count)

    line, place = coordinates((line_count, length), ROW)
    own, other = _sort_key(lines.at(ROW)), _sort_key(lines.at(line * length + COLUMN))
    ahead = (other > own if largest else other < own) | (other.equals(own) & (place > COLUMN))
    ranks = fold_rows(graph, "sum", ahead.to("u32"), lines.shape, length)

    line, rank = coordinates((line_count, count), ROW)
    holder = select(ranks.at(line * length + COLUMN).equals(rank), COLUMN, 0)
    places = fold_rows(graph, "max", holder, shape, length)
    values = lines.at(coordinates((line_count, count))[0] * length + places.at())
    results = graph.map(x.dtype, shape, values), graph.map(INT64, shape, places.at())
    return [result.moved(last, axis) for result in results]


def _sort_key(value: Expr) -> Expr:
    if value.kind != "f32":
        return value
    magnitude = value.call("bitcast<i32>", kind="i32") & 0x7FFFFFFF
    return select(~is_nan(value), select(value < 0, magnitude * -1, magnitude), 0x7FFFFFFF)


@operator("OneHot", since=9)
def one_hot(
    graph: Lowering, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    require_type("indices", indices, *NUMBERS)
    require_shape("values", values, (2,))
    axis = resolve_axis(axis, indices.rank + 1)
    classes = graph.integer(graph.host(np.asarray, depth, INT64, shape=depth.shape))
    require(classes > 0, f"depth is {classes}, but must be positive")
    shape = (*indices.shape[:axis], classes, *indices.shape[axis:])
    index = indices.unsqueezed(axis).broadcast(shape).at()
    wanted = (index.call("min", classes) if index.kind == "u32" else index).to("i32")
    position = coordinates(shape)[axis].to("i32")
    hot = position.equals(select(wanted < 0, wanted + classes, wanted))
    return graph.map(values.dtype, shape, values.at(hot.to("u32")))


@operator("ReverseSequence", since=10)
def reverse_sequence(
    graph: Lowering,
    input: Tensor,
    sequence_lens: Tensor,
    *,
    batch_axis: Literal[0, 1] = 1,
    time_axis: Literal[0, 1] = 0,
) -> Tensor:
    require(input.rank >= 2 and batch_axis != time_axis, "it needs a batch axis and a time axis")
    require_type("sequence_lens", sequence_lens, INT64)
    require_shape("sequence_lens", sequence_lens, (input.shape[batch_axis],))
    at, most = coordinates(input.shape), input.shape[time_axis]
    name = graph.name_of(sequence_lens)
    length = checked_position(graph, sequence_lens, at[batch_axis], most + 1, name, wraps=False)
    at[time_axis] = select(at[time_axis] < length, length - at[time_axis] - 1, at[time_axis])
    return graph.map(input.dtype, input.shape, input.element(*at))


@operator("TensorScatter", since=24)
def tensor_scatter(
    graph: Lowering,
    past_cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    shape, axis = past_cache.shape, resolve_axis(axis, past_cache.rank)
    require(
        axis > 0 and update.rank == len(shape), "the axis cannot be the batch's, nor ranks differ"
    )
    capacity, length = shape[axis], update.shape[axis]
    require_type("update", update, past_cache.dtype)
    require_shape("update", update, (*shape[:axis], length, *shape[axis + 1 :]))
    require(length <= capacity, f"update {describe(update.shape)} exceeds {describe(shape)}")
    if update.size == 0:
        return past_cache
    at, start = coordinates(shape), lift(0, "u32")
    if write_indices is not None:
        require_type("write_indices", write_indices, INT32, INT64)
        require_shape("write_indices", write_indices, shape[:1])
        starts = capacity - length + 1 if mode == "linear" else 2**31 - 1
        name = graph.name_of(write_indices)
        start = checked_position(graph, write_indices, at[0], starts, name, wraps=False)
    step = (at[axis] + capacity - start % capacity) % capacity
    at[axis] = step.call("min", length - 1)
    value = select(step < length, update.element(*at), past_cache.at())
    return graph.map(past_cache.dtype, shape, value)


@operator("NonZero", since=9)
def non_zero(graph: Lowering, x: Tensor) -> Tensor:
    """The values decide the result's shape, so they must be on the host."""
    count = graph.integer(graph.host(np.count_nonzero, x, shape=()))
    return graph.host(_nonzero_positions, x, shape=(x.rank, count))


def _nonzero_positions(x: Array) -> Any:
    return np.argwhere(x).T.astype(INT64, order="C")


@operator("Compress", since=9)
def compress(
    graph: Lowering, input: Tensor, condition: Tensor, *, axis: int | None = None
) -> Tensor:
    require_type("condition", condition, BOOL)
    require(condition.rank == 1, f"condition has shape {describe(condition.shape)}, not rank 1")
    data = graph.reshape(input, (input.size,)) if axis is None else input
    return gather(graph, data, non_zero(graph, condition).picked(0, 0), axis=axis or 0)
