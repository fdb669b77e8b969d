"""Pooling: a fold over each window, or over all of each channel."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from wgpu_ep.dtypes import FLOATS, INT8, INT64, UINT8, word_dtype
from wgpu_ep.errors import UnsupportedError
from wgpu_ep.expression import COLUMN, ROW, Expr, lift, select
from wgpu_ep.lowering import Lowering, require, require_type
from wgpu_ep.ops.elementwise import is_nan
from wgpu_ep.ops.folds import Fold, fold_rows, neutral
from wgpu_ep.ops.reductions import MAX, MEAN, Reduction, with_axes
from wgpu_ep.ops.windows import AutoPad, Slide, slides
from wgpu_ep.registry import operator, with_attributes_of
from wgpu_ep.tensor import Tensor, coordinates, describe, row_major


class _Windows:
    """A row for each element of the result, and a column for each tap of its window."""

    def __init__(
        self,
        graph: Lowering,
        x: Tensor,
        *,
        kernel_shape: Sequence[int],
        auto_pad: AutoPad = "NOTSET",
        ceil_mode: int = 0,
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        strides: Sequence[int] = (),
    ) -> None:
        self.graph, self.x = graph, x
        self.axes = slides(x.shape[2:], kernel_shape, auto_pad, dilations, pads, strides, ceil_mode)
        self.shape = (*x.shape[:2], *(axis.places for axis in self.axes))
        self.taps = math.prod(kernel_shape)
        self.plane, *places = coordinates((math.prod(x.shape[:2]), *self.shape[2:]), ROW)
        taps = coordinates(kernel_shape, COLUMN)
        self.positions = list(map(Slide.position, self.axes, places, taps))
        self.inside = lift(True, "bool")
        for axis, position in zip(self.axes, self.positions, strict=True):
            self.inside &= position < axis.size
        # A producer that is fused in must not be asked for the padding.
        index = row_major([self.plane, *self.positions], (1, *x.shape[2:]))
        self.element = x.at(select(self.inside, index, 0))

    def fold(self, fold: Fold, term: Expr) -> Tensor:
        term = select(self.inside, term, neutral(fold, word_dtype(term.kind)))
        return fold_rows(self.graph, fold, term, self.shape, self.taps)

    def count_inside(self) -> Expr:
        """How many taps of the window at INDEX miss the padding."""
        total = lift(1, "i32")
        for axis, place in zip(self.axes, coordinates(self.shape)[2:], strict=True):
            start = (place * axis.stride).to("i32") - axis.before
            low, high = (
                ((lift(edge, "i32") - start).call("max", 0) + (axis.dilation - 1)) // axis.dilation
                for edge in (0, axis.size)
            )
            total *= (high.call("min", axis.kernel) - low).call("max", 0)
        return total.to("f32")


def _pool(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda lower: operator(name)(with_attributes_of(_Windows, lower))


@_pool("MaxPool")
def max_pool(
    graph: Lowering, x: Tensor, *, storage_order: Literal[0, 1] = 0, **window: Any
) -> tuple[Tensor, Tensor | None]:
    require_type("the input", x, *FLOATS, INT8, UINT8)
    windows = _Windows(graph, x, **window)
    peaks = windows.fold("max", windows.element)
    out = peaks if peaks.dtype == x.dtype else graph.map(x.dtype, peaks.shape, peaks.at())
    if not graph.wants(1):
        return out, None
    found = windows.element.equals(peaks.at(ROW))
    if x.dtype in FLOATS:
        found |= is_nan(windows.element)
    first = windows.fold("min", select(found, COLUMN, 2**32 - 1))
    order = slice(None, None, -1 if storage_order else 1)
    index = row_major([windows.plane, *windows.positions[order]], (1, *x.shape[2:][order]))
    chosen = windows.fold("max", select(COLUMN.equals(first.at(ROW)), index, 0))
    return out, graph.map(INT64, chosen.shape, chosen.at())


@_pool("AveragePool")
def average_pool(
    graph: Lowering, x: Tensor, *, count_include_pad: int = 0, **window: Any
) -> Tensor:
    require_type("the input", x, *FLOATS)
    windows = _Windows(graph, x, **window)
    if count_include_pad and any(axis.overhangs for axis in windows.axes):
        # ONNX's reference counts the taps beyond the padding, and onnxruntime does not.
        raise UnsupportedError("count_include_pad is ambiguous for a window that passes the pads")
    total = windows.fold("sum", windows.element)
    count = windows.taps if count_include_pad else windows.count_inside()
    return graph.map(x.dtype, total.shape, total.at() / count)


def _power(x: Expr, p: int) -> Expr:
    return x.call("abs").call("precise_pow", p)


def _root(total: Expr, p: int) -> Expr:
    require(p > 0, f"p is {p}, but must be positive")
    return total.call("precise_pow", 1 / p)


@_pool("LpPool")
def lp_pool(graph: Lowering, x: Tensor, *, p: int = 2, **window: Any) -> Tensor:
    require_type("the input", x, *FLOATS)
    windows = _Windows(graph, x, **window)
    total = windows.fold("sum", _power(windows.element, p))
    return graph.map(x.dtype, total.shape, _root(total.at(), p))


def _over_channels(graph: Lowering, x: Tensor, reduction: Reduction) -> Tensor:
    require_type("the input", x, *FLOATS)
    require(x.rank >= 2, f"the input has shape {describe(x.shape)}, with no channels")
    return with_axes(reduction(graph, x, range(2, x.rank)), range(2, x.rank))


operator("GlobalAveragePool")(lambda graph, x: _over_channels(graph, x, MEAN))
operator("GlobalMaxPool")(lambda graph, x: _over_channels(graph, x, MAX))


@operator("GlobalLpPool", since=2)
def global_lp_pool(graph: Lowering, x: Tensor, *, p: int = 2) -> Tensor:
    norm = Reduction("sum", None, lambda value: _power(value, p), lambda total, _: _root(total, p))
    return _over_channels(graph, x, norm)
