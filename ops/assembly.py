"""Operators that build a tensor out of copies, constants and counters."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from wgpu_ep.dtypes import FLOATS, Array
from wgpu_ep.expression import Expr, lift, select
from wgpu_ep.lowering import (
    Lowering,
    count_elements,
    require,
    require_shape,
    require_type,
    resolve_axes,
    resolve_axis,
)
from wgpu_ep.ops.elementwise import element_type
from wgpu_ep.ops.kv_cache import extend_cache
from wgpu_ep.registry import operator
from wgpu_ep.resident import CACHE_RANK, Fed
from wgpu_ep.tensor import Shape, Tensor, coordinates, describe
from wgpu_ep.tracing import ceil_div, derive

_MOST_JOINED = 4  # by one pass, which leaves bindings for fusion and for split tensors


@operator("Concat", since=4)
def concat(graph: Lowering, first: Tensor, *others: Tensor, axis: int) -> Tensor:
    axis = resolve_axis(axis, first.rank)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for other in others:
        require_type("an input", other, first.dtype)
        require(other.rank == first.rank, f"the inputs have ranks {first.rank} and {other.rank}")
        require_shape("an input", other, (*before, other.shape[axis], *after))
    if isinstance(first.storage, Fed) and len(others) == 1 and _is_token_axis(first, axis):
        return extend_cache(graph, first, others[0])
    pieces = [piece for piece in (first, *others) if piece.shape[axis] != 0]
    if len(pieces) <= 1:
        return pieces[0] if pieces else first
    shape = (*before, sum(piece.shape[axis] for piece in pieces), *after)
    if graph.prefers_host(first.dtype, shape, *pieces):
        return graph.rearrange(_concatenate, axis, *pieces, dtype=first.dtype, shape=shape)
    if len(pieces) > _MOST_JOINED:
        step = ceil_div(len(pieces), _MOST_JOINED)
        groups = (pieces[start : start + step] for start in range(0, len(pieces), step))
        return concat(graph, *(concat(graph, *group, axis=axis) for group in groups), axis=axis)

    inner = math.prod(after)
    row, column = coordinates((math.prod(before), shape[axis] * inner))
    start, value = 0, None
    for piece in pieces:
        width = piece.shape[axis] * inner
        # Every piece is evaluated, and a producer that is fused in must see only its own indices.
        element = piece.at(row * width + (column + -start).call("min", width - 1))
        value = element if value is None else select(column >= start, element, value)
        start += width
    assert value is not None
    return graph.map(first.dtype, shape, value)


def _is_token_axis(past: Tensor, axis: int) -> bool:
    return past.rank >= CACHE_RANK and axis == past.rank - 2 and past.dtype in FLOATS


def _concatenate(axis: int, *pieces: Array) -> Array:
    return np.concatenate(pieces, axis)


def requested_shape(graph: Lowering, shape: Tensor) -> Shape:
    sizes = tuple(graph.integers(shape))
    require(all(size >= 0 for size in sizes), f"shape {describe(sizes)} is negative")
    count_elements(sizes)
    return sizes


@operator("ConstantOfShape", since=9)
def constant_of_shape(graph: Lowering, input: Tensor, *, value: Any = None) -> Tensor:
    fill = np.float32(0) if value is None else value.numpy().reshape(())
    return graph.constant(fill, fill.dtype).broadcast(requested_shape(graph, input))


@operator("Range", since=11)
def range_of(
    graph: Lowering, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: Literal[1] = 1
) -> Tensor:
    for name, tensor in (("start", start), ("limit", limit), ("delta", delta)):
        require_type(name, tensor, start.dtype)
        require(tensor.size == 1, f"{name} must be a scalar")
    if start.dtype.kind == "i":
        first, end, step = map(graph.integer, (start, limit, delta))
        require(step != 0, "delta is 0")
        steps = ceil_div(end - first, step)
        count = steps if steps >= 0 else 0
    else:
        count = graph.integer(graph.host(_count_steps, start, limit, delta, shape=()))
    return graph.host(_steps, start, delta, count, shape=(count,))


def _count_steps(start: Array, limit: Array, delta: Array) -> int:
    require(delta.item() != 0, "delta is 0")
    return min(max(math.ceil((limit.item() - start.item()) / delta.item()), 0), 2**62)


def _steps(start: Array, delta: Array, count: int) -> Array:
    return np.asarray(start.item() + np.arange(count) * delta.item(), start.dtype)


@operator("Tile", since=6)
def tile(graph: Lowering, input: Tensor, repeats: Tensor) -> Tensor:
    require_shape("repeats", repeats, (input.rank,))
    counts, spread = requested_shape(graph, repeats), input
    for axis in range(input.rank):
        spread = spread.unsqueezed(2 * axis)
    pairs = list(zip(counts, input.shape, strict=True))
    shape = [count * size for count, size in pairs]
    count_elements(shape)
    return graph.reshape(spread.broadcast([size for pair in pairs for size in pair]), shape)


def _diagonal(shape: Shape) -> Expr:
    """How far each element lies above the main diagonal."""
    _, row, column = coordinates((math.prod(shape[:-2]), *shape[-2:]))
    return column.to("i32") - row.to("i32")


def _clamp(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


@operator("Trilu", since=14)
def trilu(graph: Lowering, input: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    require(input.rank >= 2, f"the input has shape {describe(input.shape)}, not that of matrices")
    rows, columns = input.shape[-2:]
    offset = 0 if k is None else derive(_clamp, graph.integer(k), -rows, columns)
    if graph.prefers_host(input.dtype, input.shape, input):
        return graph.host(np.triu if upper else np.tril, input, offset, shape=input.shape)
    diagonal = _diagonal(input.shape)
    kept = diagonal >= offset if upper else diagonal <= offset
    return graph.map(input.dtype, input.shape, select(kept, input.at(), 0))


@operator("EyeLike", since=9)
def eye_like(graph: Lowering, input: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require(input.rank == 2, f"the input has shape {describe(input.shape)}, not that of a matrix")
    ones = _diagonal(input.shape).equals(_clamp(k, 1 - 2**31, 2**31 - 1))
    return graph.map(element_type(dtype) if dtype else input.dtype, input.shape, ones)


PadMode = Literal["constant", "edge", "reflect", "wrap"]


@operator("Pad", since=11)
def pad(
    graph: Lowering,
    data: Tensor,
    pads: Tensor,
    constant_value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: PadMode = "constant",
) -> Tensor:
    chosen = range(data.rank) if axes is None else resolve_axes(graph.integers(axes), data.rank)
    require_shape("pads", pads, (2 * len(chosen),))
    amounts = graph.integers(pads)
    margins = dict(zip(chosen, zip(amounts, amounts[len(chosen) :], strict=False), strict=True))
    return padded(graph, data, margins, constant_value, mode)


def padded(
    graph: Lowering,
    data: Tensor,
    margins: dict[int, tuple[int, int]],
    fill: Tensor | None = None,
    mode: PadMode = "constant",
) -> Tensor:
    """`margins` gives, for some axes, what is added before and after. A negative one crops."""
    fill = graph.constant(0, data.dtype) if fill is None else fill
    require_type("constant_value", fill, data.dtype)
    require(fill.size == 1, "constant_value must be a scalar")
    fill, widths = graph.reshape(fill, ()), [(0, 0)] * data.rank
    for axis, margin in margins.items():
        head, tail = (0 if amount >= 0 else -amount for amount in margin)
        size, kept = data.shape[axis] + sum(margin), data.shape[axis] - head - tail
        require(size >= 0, f"pads remove more than all of axis {axis}")
        data = data.sliced(axis, head, kept) if kept > 0 else data.sliced(axis, 0, 0)
        widths[axis] = (margin[0] + head, margin[1] + tail) if kept > 0 else (size, 0)
    shape = [size + sum(width) for size, width in zip(data.shape, widths, strict=True)]
    if data.size == 0:
        require(mode == "constant" or count_elements(shape) == 0, "an empty input has no edge")
        return fill.broadcast(shape)
    if data.rank == 0:
        return data
    if graph.prefers_host(data.dtype, shape, data, fill):
        return graph.host(_pad_array, data, widths, mode, fill, shape=shape)

    positions, inside = coordinates(shape), lift(True, "bool")
    for axis in margins:
        size = data.shape[axis]
        shifted = positions[axis] + -widths[axis][0]  # wraps to a large number before the data
        inside &= shifted < size
        positions[axis] = _source_position(positions[axis], widths[axis][0], size, mode)
    value = data.element(*positions)
    return graph.map(
        data.dtype, shape, select(inside, value, fill.at()) if mode == "constant" else value
    )


def _source_position(position: Expr, margin: int, size: int, mode: PadMode) -> Expr:
    if mode in ("constant", "edge"):
        return (position.call("max", margin) - margin).call("min", size - 1)
    period = size if mode == "wrap" else derive(max, 2 * size - 2, 1)
    phase = (position + -margin % period) % period
    return phase if mode == "wrap" else phase.call("min", lift(period, "u32") - phase)


def _pad_array(data: Array, widths: Any, mode: PadMode, fill: Array) -> Array:
    return (
        np.pad(data, widths, constant_values=fill)
        if mode == "constant"
        else np.pad(data, widths, mode)
    )


@operator("CenterCropPad", since=18)
def center_crop_pad(
    graph: Lowering, input_data: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None
) -> Tensor:
    chosen = range(input_data.rank) if axes is None else resolve_axes(axes, input_data.rank)
    require_shape("shape", shape, (len(chosen),))
    margins = {}
    for axis, size in zip(chosen, requested_shape(graph, shape), strict=True):
        added = size - input_data.shape[axis]
        before = added // 2 if added >= 0 else -(-added // 2)
        margins[axis] = (before, added - before)
    return padded(graph, input_data, margins)
