"""Reductions, running totals and the positions of extremes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wgpu_ep.dtypes import BOOL, FLOATS, INT64, NUMBERS, Array, DType, word_kind
from wgpu_ep.expression import COLUMN, ROW, Expr, lift, select
from wgpu_ep.lowering import Lowering, require, require_support, require_type, resolve_axis
from wgpu_ep.ops.arithmetic import divide_arrays
from wgpu_ep.ops.elementwise import is_nan, is_wide, typed, unwrapped, wrapped
from wgpu_ep.ops.folds import Fold, fold_rows, neutral, scan_rows
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Shape, Tensor

UFUNCS = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}


def _unchanged(x: Any) -> Any:
    return x


def exactly(
    graph: Lowering,
    dtype: DType,
    fold: Fold,
    totals: Callable[[Expr], Tensor],
    element: Expr,
    term: Callable[[Expr], Expr] = _unchanged,
) -> tuple[Tensor, Expr]:
    """`totals` of the terms, and its elements. A 64-bit total is checked against one in floats."""
    result = totals(term(element.to(word_kind(dtype))))
    if not is_wide(dtype) or fold in ("max", "min"):
        return result, wrapped(result.at(), dtype)
    return result, unwrapped(graph, result.at(), totals(term(element.to("f32"))).at())


@dataclass(frozen=True)
class Reduction:
    """`finish(the fold of term(x), the number of terms)`."""

    fold: Fold
    host: Callable[[Array, Shape], Any] | None = None
    term: Callable[[Expr], Expr] = _unchanged
    finish: Callable[[Expr, int], Expr] | None = None
    takes: tuple[DType, ...] = NUMBERS

    def __call__(self, graph: Lowering, data: Tensor, axes: Sequence[int]) -> Tensor:
        """The result lacks the axes."""
        require_support(data, *self.takes)
        dtype, kept = data.dtype, [axis for axis in range(data.rank) if axis not in axes]
        shape = tuple(data.shape[axis] for axis in kept)
        columns = math.prod(data.shape[axis] for axis in axes)
        if self.fold == "product" and graph.are_sizes(shape, data):
            return graph.rearrange(np.prod, data, tuple(axes), dtype=dtype, shape=shape)
        if self.host is not None and graph.prefers_host(dtype, data.shape, data):
            return graph.host(typed, dtype, self.host, data, tuple(axes), shape=shape)
        if self.fold in ("max", "min") and columns == 0:
            return graph.constant(neutral(self.fold, dtype), dtype).broadcast(shape)

        def totals(term: Expr) -> Tensor:
            return fold_rows(graph, self.fold, term, shape, columns)

        element = data.transposed(*kept, *sorted(axes)).at()
        result, value = exactly(graph, dtype, self.fold, totals, element, self.term)
        if self.finish is None and result.dtype == dtype:
            return result
        return graph.map(dtype, shape, self.finish(value, columns) if self.finish else value)


def _log_sum_exp(graph: Lowering, data: Tensor, axes: Sequence[int]) -> Tensor:
    require_support(data, *FLOATS)
    peak = MAX(graph, data, axes)
    shift = select(peak.at(ROW).call("abs") < math.inf, peak.at(ROW), 0)
    kept = [axis for axis in range(data.rank) if axis not in axes]
    terms = (data.transposed(*kept, *axes).at() - shift).call("precise_exp")
    total = fold_rows(graph, "sum", terms, peak.shape, math.prod(data.shape[at] for at in axes))
    value = total.at().call("precise_log") + peak.at()
    finite = peak.at().call("is_finite", kind="bool")
    return graph.map(data.dtype, peak.shape, select(finite, value, peak.at()))


def _extreme(array: Array, axes: Shape, fold: Fold) -> Any:
    return UFUNCS[fold].reduce(array, axes, initial=neutral(fold, array.dtype))


def _mean(array: Array, axes: Shape) -> Any:
    total = np.sum(array, axes, np.float64 if array.dtype.kind == "f" else None)
    return divide_arrays(total, total.dtype.type(math.prod(array.shape[axis] for axis in axes)))


def _square(x: Expr) -> Expr:
    return x * x


MAX = Reduction("max", lambda x, axes: _extreme(x, axes, "max"), takes=(*NUMBERS, BOOL))
MIN = Reduction("min", lambda x, axes: _extreme(x, axes, "min"), takes=(*NUMBERS, BOOL))
SUM = Reduction("sum", np.sum)
MEAN = Reduction("sum", _mean, finish=lambda total, count: total / lift(count, total.kind))
L1 = Reduction("sum", lambda x, axes: np.abs(x).sum(axes), lambda x: x.call("abs"))
L2 = Reduction("sum", None, _square, lambda total, _: total.call("sqrt"), FLOATS)
_REDUCTIONS: dict[str, Callable[[Lowering, Tensor, Sequence[int]], Tensor]] = {
    "L1": L1,
    "L2": L2,
    "LogSum": Reduction("sum", finish=lambda total, _: total.call("precise_log"), takes=FLOATS),
    "LogSumExp": _log_sum_exp,
    "Max": MAX,
    "Mean": MEAN,
    "Min": MIN,
    "Prod": Reduction("product", np.prod),
    "Sum": SUM,
    "SumSquare": Reduction("sum", lambda x, axes: np.square(x).sum(axes), _square),
}


def with_axes(result: Tensor, axes: Sequence[int]) -> Tensor:
    """A reduction's result, with the reduced axes back at size 1."""
    for axis in sorted(axes):
        result = result.unsqueezed(axis)
    return result


def _register_reduction(name: str) -> None:
    def over(graph: Lowering, data: Tensor, axes: Sequence[int], keepdims: int) -> Tensor:
        axes = sorted({resolve_axis(axis, data.rank) for axis in axes})
        result = _REDUCTIONS[name](graph, data, axes)
        return with_axes(result, axes) if keepdims else result

    @operator(f"Reduce{name}")
    def by_attribute(
        graph: Lowering, data: Tensor, *, axes: Sequence[int] = (), keepdims: int = 1
    ) -> Tensor:
        return over(graph, data, axes or range(data.rank), keepdims)

    @operator(f"Reduce{name}", since=13 if name == "Sum" else 18)
    def by_input(
        graph: Lowering,
        data: Tensor,
        axes: Tensor | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        given = [] if axes is None else graph.integers(axes)
        return over(graph, data, given or range(0 if noop_with_empty_axes else data.rank), keepdims)


for _name in _REDUCTIONS:
    _register_reduction(_name)


def position_of_extreme(graph: Lowering, fold: Fold, data: Tensor, axis: int, last: bool) -> Tensor:
    """As in NumPy, a NaN is the extreme of its row. The result lacks the axis."""
    require_type("the input", data, *NUMBERS)
    rows = data.moved(axis, data.rank - 1)
    shape, columns = rows.shape[:-1], rows.shape[-1]
    require(columns > 0, f"axis {axis} is empty")
    if graph.prefers_host(INT64, shape, data):
        return graph.host(_position_in_rows, rows, fold, last, shape=shape)
    element = rows.at()
    found = element.equals(fold_rows(graph, fold, element, shape, columns).at(ROW))
    if element.kind == "f32":
        found |= is_nan(element)
    candidate = select(found, COLUMN.to("i32"), -1 if last else 2**31 - 1)
    position = fold_rows(graph, "max" if last else "min", candidate, shape, columns)
    return graph.map(INT64, shape, position.at())


def _position_in_rows(rows: Array, fold: Fold, last: bool) -> Array:
    search = np.argmax if fold == "max" else np.argmin
    found = rows.shape[-1] - 1 - search(rows[..., ::-1], -1) if last else search(rows, -1)
    return np.asarray(found, INT64)


def _register_position(name: str, fold: Fold) -> None:
    @operator(name)
    def lower(
        graph: Lowering,
        data: Tensor,
        *,
        axis: int = 0,
        keepdims: int = 1,
        select_last_index: int = 0,
    ) -> Tensor:
        axis = resolve_axis(axis, data.rank)
        result = position_of_extreme(graph, fold, data, axis, bool(select_last_index))
        return result.unsqueezed(axis) if keepdims else result


def _register_running(name: str, fold: Fold, since: int) -> None:
    @operator(name, since=since)
    def lower(
        graph: Lowering, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
    ) -> Tensor:
        require_type("the input", x, *NUMBERS)
        along, last = resolve_axis(graph.integer(axis), x.rank), x.rank - 1
        if x.size == 0:
            return x
        rows = x.moved(along, last)
        rows = rows.flipped(last) if reverse else rows

        def totals(term: Expr) -> Tensor:
            return scan_rows(graph, fold, term, rows.shape, bool(exclusive))

        if graph.prefers_host(x.dtype, x.shape, x):
            result = graph.host(_running, rows, fold, exclusive, shape=rows.shape)
        else:
            result, value = exactly(graph, x.dtype, fold, totals, rows.at())
            result = result if result.dtype == x.dtype else graph.map(x.dtype, rows.shape, value)
        return (result.flipped(last) if reverse else result).moved(last, along)


def _running(rows: Array, fold: Fold, exclusive: int) -> Array:
    totals: Array = UFUNCS[fold].accumulate(rows, -1, rows.dtype)
    if exclusive:
        totals = np.roll(totals, 1, -1)
        totals[..., 0] = neutral(fold, rows.dtype)
    return totals


_register_position("ArgMax", "max")
_register_position("ArgMin", "min")
_register_running("CumSum", "sum", 11)
_register_running("CumProd", "product", 26)
