"""Scatters. Each output element looks for its updates, so that no two invocations share one."""

import math
from typing import Literal, TypeAlias

import numpy as np

from wgpu_ep.dtypes import INT32, NUMBERS, Array, word_dtype
from wgpu_ep.errors import LimitError
from wgpu_ep.expression import COLUMN, ROW, Expr, select
from wgpu_ep.lowering import (
    MOST_ELEMENTS,
    Lowering,
    require_shape,
    require_support,
    require_type,
)
from wgpu_ep.ops.folds import Fold, fold_rows, neutral
from wgpu_ep.ops.indexing import element_numbers, slice_numbers
from wgpu_ep.ops.reductions import UFUNCS, exactly
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Tensor, coordinates

Combination: TypeAlias = Literal["none", "add", "mul", "max", "min"]

_FOLDS: dict[str, Fold] = {"add": "sum", "mul": "product", "max": "max", "min": "min"}


@operator("ScatterND", since=11)
def scatter_nd(
    graph: Lowering,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    reduction: Combination = "none",
) -> Tensor:
    targets = slice_numbers(graph, data, indices, 0)
    depth = int(indices.shape[-1])
    require_shape("updates", updates, (*indices.shape[:-1], *data.shape[depth:]))
    return _scatter(graph, data, depth, targets, updates, reduction)


@operator("ScatterElements", since=11)
@operator("Scatter", since=9)
def scatter_elements(
    graph: Lowering,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: Combination = "none",
) -> Tensor:
    require_shape("updates", updates, indices.shape)
    targets = element_numbers(graph, data, indices, axis)
    return _scatter(graph, data, data.rank, targets, updates, reduction)


def _scatter(
    graph: Lowering,
    data: Tensor,
    depth: int,
    targets: Tensor,
    updates: Tensor,
    reduction: Combination,
) -> Tensor:
    """`targets` numbers the slice that each update goes to, over the first `depth` axes."""
    require_type("updates", updates, data.dtype)
    slices, inner = math.prod(data.shape[:depth]), math.prod(data.shape[depth:])
    if updates.size == 0:
        return data
    if graph.prefers_host(data.dtype, data.shape, data, targets, updates):
        return graph.host(
            _scatter_arrays, data, inner, targets, updates, reduction, shape=data.shape
        )

    if reduction == "none":
        if targets.is_on_host:
            latest = graph.host(_latest_updates, targets, slices, shape=(slices,))
        else:
            _require_searchable(slices, targets.size)
            latest = fold_rows(graph, "max", _if_aimed_at(targets, ROW), (slices,), targets.size)
        target, within = coordinates((slices, inner))
        which = latest.at(target)
        update = updates.at(which.call("max", 0).to("u32") * inner + within)
        return graph.map(data.dtype, data.shape, select(which >= 0, update, data.at()))

    require_support(data, *NUMBERS)
    fold, (target, within) = _FOLDS[reduction], coordinates((slices, inner), ROW)
    if targets.is_on_host:
        columns = graph.integer(graph.host(_most_repeats, targets, shape=()))
        table = graph.host(_updates_by_slice, targets, slices, columns, shape=(slices, columns))
        which = table.element(target, COLUMN)
    else:
        columns, which = targets.size, _if_aimed_at(targets, target)
    _require_searchable(data.size, columns)
    update = updates.at(which.call("max", 0).to("u32") * inner + within)
    # The last column stands for the element that is there already.
    element = select(COLUMN.equals(columns), data.at(ROW), update)
    present = COLUMN.equals(columns) | (which >= 0)

    def totals(term: Expr) -> Tensor:
        term = select(present, term, neutral(fold, word_dtype(term.kind)))
        return fold_rows(graph, fold, term, data.shape, columns + 1)

    return graph.map(data.dtype, data.shape, exactly(graph, data.dtype, fold, totals, element)[1])


def _if_aimed_at(targets: Tensor, target: Expr) -> Expr:
    """The number of the update in this column if it goes to `target`, or else -1."""
    return select(targets.at(COLUMN).to("u32").equals(target), COLUMN.to("i32"), -1)


def _require_searchable(places: int, updates: int) -> None:
    if places * updates > MOST_ELEMENTS:
        raise LimitError(
            f"searching {updates} updates for each of {places} places is past the limit of "
            f"{MOST_ELEMENTS} steps"
        )


def _scatter_arrays(
    data: Array, inner: int, targets: Array, updates: Array, reduction: Combination
) -> Array:
    result, rows = data.copy().reshape(-1, inner), updates.reshape(-1, inner)
    if reduction == "none":
        result[targets.reshape(-1)] = rows
    else:
        UFUNCS[_FOLDS[reduction]].at(result, targets.reshape(-1), rows)
    return result.reshape(data.shape)


def _latest_updates(targets: Array, slices: int) -> Array:
    latest = np.full(slices, -1, INT32)
    latest[targets.reshape(-1)] = np.arange(targets.size)
    return latest


def _most_repeats(targets: Array) -> int:
    return int(np.unique(targets, return_counts=True)[1].max())


def _updates_by_slice(targets: Array, slices: int, columns: int) -> Array:
    """The updates of each slice in order, padded with -1."""
    order = np.argsort(targets, axis=None, kind="stable")
    ordered = targets.reshape(-1)[order]
    table = np.full((slices, columns), -1, INT32)
    table[ordered, np.arange(order.size) - np.searchsorted(ordered, ordered)] = order
    return table
