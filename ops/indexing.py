"""Operators that pick elements by index."""

import math

import numpy as np

from wgpu_ep.dtypes import INT32, INT64, Array
from wgpu_ep.errors import InputError
from wgpu_ep.expression import Expr, select
from wgpu_ep.lowering import Lowering, require_type, resolve_axis
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Tensor, coordinates
from wgpu_ep.tracing import same


@operator("Gather")
def gather(graph: Lowering, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    require_type("indices", indices, INT32, INT64)
    axis = resolve_axis(axis, data.rank)
    shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
    name = graph.name_of(indices)
    if graph.prefers_host(data.dtype, shape, data, indices):
        graph.check(_check_indices, indices, data.shape[axis], True, name)
        return graph.rearrange(np.take, data, indices, axis, dtype=data.dtype, shape=shape)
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
