"""Convolutions in any number of dimensions, as products of filters and patches.

For each image and group, the filters [channels out, terms] multiply the patches [terms, places],
where a term is one input channel at one position of the window.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from wgpu_ep.dtypes import FLOAT16, FLOAT32, INT8, UINT8
from wgpu_ep.expression import INDEX, Expr, Operand, select
from wgpu_ep.lowering import Lowering, require, require_shape, require_type
from wgpu_ep.ops.float_matmul import POSITION, START, FloatMatMul, Lines, finish_gemm, lines_of
from wgpu_ep.ops.float_tiles import choose_float_tile
from wgpu_ep.ops.integer_matmul import integer_matmul
from wgpu_ep.ops.quantized_matmul import requantized, with_bias
from wgpu_ep.ops.windows import AutoPad, Slide, slides
from wgpu_ep.registry import operator, with_attributes_of
from wgpu_ep.tensor import Shape, Tensor, coordinates, describe
from wgpu_ep.tracing import same


@dataclass(frozen=True)
class _Patches:
    x: Tensor  # [images, channels, *space]
    groups: int
    window: Shape  # [channels of a group, *kernel]
    axes: list[Slide]
    result: Shape  # [images, channels out, *places]

    @classmethod
    def under(
        cls,
        x: Tensor,
        w: Tensor,
        *,
        auto_pad: AutoPad = "NOTSET",
        dilations: Sequence[int] = (),
        group: int = 1,
        kernel_shape: Sequence[int] = (),
        pads: Sequence[int] = (),
        strides: Sequence[int] = (),
    ) -> Self:
        require(
            x.rank == w.rank > 2
            and group > 0
            and x.shape[1] == w.shape[1] * group
            and w.shape[0] % group == 0,
            f"filters {describe(w.shape)} in {group} groups do not fit X {describe(x.shape)}",
        )
        require_shape("W", w, (*w.shape[:2], *(kernel_shape or w.shape[2:])))
        axes = slides(x.shape[2:], w.shape[2:], auto_pad, dilations, pads, strides)
        result = (x.shape[0], w.shape[0], *(axis.places for axis in axes))
        return cls(x, group, w.shape[1:], axes, result)

    @property
    def batch(self) -> Shape:
        return self.result[0], self.groups

    @property
    def places(self) -> int:
        return math.prod(self.result[2:])

    @property
    def terms(self) -> int:
        return math.prod(self.window)

    def grouped(self, graph: Lowering, values: Tensor, width: int) -> Tensor:
        return graph.reshape(values, (self.groups, self.result[1] // self.groups, width))

    def term(self, patch: Expr, position: Expr, padding: Operand) -> Expr:
        """One term of a patch. Patches are counted through images, groups and places."""
        image, group, *place = coordinates((*self.batch, *self.result[2:]), patch)
        channel, *tap = coordinates(self.window, position)
        at = list(map(Slide.position, self.axes, place, tap))
        value = self.x.element(image, group * self.window[0] + channel, *at)
        for coordinate, axis in zip(at, self.axes, strict=True):
            if not (same(axis.before, 0) and same(axis.after, 0)):
                value = select(coordinate < axis.size, value, padding)
        return value


_windowed = functools.partial(with_attributes_of, _Patches.under)


def per_filter(graph: Lowering, name: str, values: Tensor, result: Shape) -> Tensor:
    """One value for each filter, shaped to broadcast to the result."""
    require_shape(name, values, result[1:2])
    return graph.reshape(values, (result[1], *[1] * (len(result) - 2)))


@operator("Conv")
@_windowed
def conv(
    graph: Lowering,
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    require_type("X", x, FLOAT32, FLOAT16)
    require_type("W", w, x.dtype)
    patches = _Patches.under(x, w, **attributes)
    filters = patches.grouped(graph, w, patches.terms)
    out, rows = graph.new(x.dtype, patches.result), filters.shape[1]
    step = FloatMatMul.of(
        out,
        lines_of(graph, filters, patches.terms, patches.batch),
        Lines(INDEX, term=patches.term(START, POSITION, 0.0)),
        (math.prod(patches.batch), rows, patches.places, patches.terms),
        choose_float_tile(graph.target, rows),
    )
    graph.emit(step)
    return out if b is None else finish_gemm(graph, out, per_filter(graph, "B", b, out.shape))


@operator("ConvInteger", since=10)
@_windowed
def conv_integer(
    graph: Lowering,
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    patches = _Patches.under(x, w, **attributes)
    return _integer_sums(graph, patches, w, x_zero_point, w_zero_point)


@operator("QLinearConv", since=10)
@_windowed
def qlinear_conv(
    graph: Lowering,
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    b: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    require_shape("x_scale", x_scale, (), (1,))
    patches = _Patches.under(x, w, **attributes)
    sums = _integer_sums(graph, patches, w, x_zero_point, w_zero_point)
    sums = with_bias(graph, sums, b and per_filter(graph, "B", b, sums.shape))
    if w_scale.size != 1:
        w_scale = per_filter(graph, "w_scale", w_scale, sums.shape)
    return requantized(graph, sums, x_scale, w_scale, y_scale, y_zero_point)


def _integer_sums(
    graph: Lowering, patches: _Patches, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None
) -> Tensor:
    require_type("x", patches.x, UINT8, INT8)
    padding: Operand = 0
    if x_zero is not None:
        require_type("x_zero_point", x_zero, patches.x.dtype)
        require_shape("x_zero_point", x_zero, (), (1,))
        padding = graph.reshape(x_zero, ()).at()
    if w_zero is not None and w_zero.size != 1:
        require_shape("w_zero_point", w_zero, w.shape[:1])
        w_zero = patches.grouped(graph, w_zero, 1)
    # This Map joins the one that packs the operand, so patches are written only once.
    terms = patches.terms
    value = patches.term(INDEX // terms, INDEX % terms, padding)
    lines = graph.map(patches.x.dtype, (*patches.batch, patches.places, terms), value)
    filters, columns = patches.grouped(graph, w, terms), lines.transposed(0, 1, 3, 2)
    sums = integer_matmul(graph, filters, columns, w_zero, x_zero, "other")
    return graph.reshape(sums, patches.result)
