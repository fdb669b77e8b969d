"""Operators that pick elements by index."""

import math

import numpy as np

from wgpu_ep.dtypes import INT32, INT64, Array
from wgpu_ep.errors import InputError
from wgpu_ep.expression import INDEX, Expr, select
from wgpu_ep.lowering import Lowering, require, require_type, resolve_axis
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Shape, Tensor, coordinates, describe, row_major
from wgpu_ep.tracing import same


@operator("Gather")
def gather(graph: Lowering, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    require_type("indices", indices, INT32, INT64)
    axis = resolve_axis(axis, data.rank)
    shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
    name = graph.name_of(indices)
    if graph.prefers_host(data.dtype, shape, data, indices):
        graph.check(_check_indices, indices, data.shape[axis], True, name)
        if indices.is_constant:
            return graph.rearrange(np.take, data, indices, axis, dtype=data.dtype, shape=shape)
        return graph.host(np.take, data, indices, axis, shape=shape)
    return graph.map(data.dtype, shape, gathered(graph, data, indices, axis, name))


def gathered(
    graph: Lowering, data: Tensor, indices: Tensor, axis: int, name: str, wraps: bool = True
) -> Expr:
    """Each element of Gather's result."""
    length, inner = data.shape[axis], math.prod(data.shape[axis + 1 :])
    outer = math.prod(data.shape[:axis])
    # A lookup table has no outer axes, and is spared the division by the number of indices.
    sizes = (indices.size, inner) if same(outer, 1) else (outer, indices.size, inner)
    *before, which, after = coordinates(sizes)
    position = checked_position(graph, indices, which, length, name, wraps)
    return data.at((before[0] * length + position if before else position) * inner + after)


@operator("GatherElements", since=11)
def gather_elements(graph: Lowering, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return _take_slices(graph, data, data.rank, element_numbers(graph, data, indices, axis))


@operator("GatherND", since=11)
def gather_nd(graph: Lowering, data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    numbers = slice_numbers(graph, data, indices, batch_dims)
    return _take_slices(graph, data, batch_dims + int(indices.shape[-1]), numbers)


def _take_slices(graph: Lowering, data: Tensor, depth: int, numbers: Tensor) -> Tensor:
    shape = (*numbers.shape, *data.shape[depth:])
    slices, inner = math.prod(data.shape[:depth]), math.prod(data.shape[depth:])
    if graph.prefers_host(data.dtype, shape, data, numbers):
        rows = graph.reshape(data, (slices, *data.shape[depth:]))
        return graph.host(np.take, rows, numbers, 0, shape=shape)
    which, within = coordinates((numbers.size, inner))
    return graph.map(data.dtype, shape, data.at(numbers.at(which).to("u32") * inner + within))


def element_numbers(graph: Lowering, data: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The row-major index in `data` of each element that GatherElements would pick."""
    require_type("indices", indices, INT32, INT64)
    axis, name = resolve_axis(axis, data.rank), graph.name_of(indices)
    require(
        indices.rank == data.rank
        and all(indices.shape[at] <= data.shape[at] for at in range(data.rank) if at != axis),
        f"indices of shape {describe(indices.shape)} do not suit data of {describe(data.shape)}",
    )
    if graph.prefers_host(indices.dtype, indices.shape, indices):
        return graph.host(_element_numbers, indices, data.shape, axis, name, shape=indices.shape)
    positions = coordinates(indices.shape)
    positions[axis] = checked_position(graph, indices, INDEX, data.shape[axis], name)
    return graph.map(INT32, indices.shape, row_major(positions, data.shape))


def slice_numbers(graph: Lowering, data: Tensor, indices: Tensor, batch_dims: int) -> Tensor:
    """The row-major index, over the axes that they address, of the slices that GatherND picks."""
    require_type("indices", indices, INT32, INT64)
    require(
        0 <= batch_dims < indices.rank
        and batch_dims + indices.shape[-1] <= data.rank
        and all(data.shape[at] in (1, indices.shape[at]) for at in range(batch_dims)),
        f"indices of shape {describe(indices.shape)} do not suit data of {describe(data.shape)}",
    )
    depth, name, shape = int(indices.shape[-1]), graph.name_of(indices), indices.shape[:-1]
    sizes = data.shape[: batch_dims + depth]
    if graph.prefers_host(indices.dtype, indices.shape, indices):
        return graph.host(_slice_numbers, indices, sizes, name, shape=shape)
    batches = zip(coordinates(shape), sizes[:batch_dims], strict=False)
    positions = [position.call("min", size - 1) for position, size in batches]
    for at, size in enumerate(sizes[batch_dims:]):
        positions.append(checked_position(graph, indices, INDEX * depth + at, size, name))
    return graph.map(INT32, shape, row_major(positions, sizes))


def _element_numbers(indices: Array, shape: Shape, axis: int, name: str) -> Array:
    _check_indices(indices, shape[axis], True, name)
    positions: list[Array] = list(np.indices(indices.shape, sparse=True))
    positions[axis] = indices
    return _ravel(positions, shape, indices.shape)


def _slice_numbers(indices: Array, sizes: Shape, name: str) -> Array:
    batch_dims, shape = len(sizes) - indices.shape[-1], indices.shape[:-1]
    given = list(np.moveaxis(indices, -1, 0))
    for positions, size in zip(given, sizes[batch_dims:], strict=True):
        _check_indices(np.asarray(positions), size, True, name)
    return _ravel([*np.indices(shape, sparse=True)[:batch_dims], *given], sizes, shape)


def _ravel(positions: list[Array], sizes: Shape, shape: Shape) -> Array:
    numbers = np.zeros(shape, INT64)
    for at, size in zip(positions, sizes, strict=True):
        numbers = numbers * size + at % size
    return numbers


def checked_position(
    graph: Lowering, indices: Tensor, at: Expr, length: int, name: str, wraps: bool = True
) -> Expr:
    """Element `at` of `indices`, as a position on an axis. One out of range is an error."""
    index = indices.at(at)
    if indices.is_on_host:
        graph.check(_check_indices, indices, length, wraps, name)
    else:
        valid = (index >= (-length if wraps else 0)) & (index < length)
        index = graph.checked(index, valid, f"{name} holds an index that is out of range")
    return (select(index < 0, index + length, index) if wraps else index).to("u32")


def _check_indices(indices: Array, length: int, wraps: bool, name: str) -> None:
    least = -length if wraps else 0
    if indices.size and not (least <= indices.min() and indices.max() < length):
        bad = indices[(indices < least) | (indices >= length)].flat[0]
        raise InputError(f"{name} holds {bad}, which is outside the range {least} to {length - 1}")
