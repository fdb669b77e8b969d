"""Sees through the copy that a Reshape makes of a strided view.

Exporters reshape keys to transpose them or to repeat their heads. A kernel that takes any strides
can read the original instead, and the copy is then dropped from the plan.
"""

from dataclasses import dataclass
from itertools import pairwise

from wgpu_ep.tensor import Storage, Tensor, dense_strides
from wgpu_ep.tracing import same


@dataclass(eq=False)
class Copy(Storage):
    """The elements of `original`, in row-major order."""

    original: Tensor


def uncopied(tensor: Tensor, repeating_axis: int | None = None) -> Tensor:
    """The same elements where they first lay, or `tensor` itself if no view can reach them there.

    If `repeating_axis` holds each entry several times in a row, the result holds it once.
    """
    if not isinstance(tensor.storage, Copy) or not same(tensor.offset, 0):
        return tensor
    original = tensor.storage.original
    layout = zip(original.shape, dense_strides(original.shape), original.strides, strict=True)
    # (size, stride in the copy, stride in the original)
    axes = [axis for axis in layout if not same(axis[0], 1)]
    found: list[tuple[int, int]] = []
    for position, (size, stride) in enumerate(zip(tensor.shape, tensor.strides, strict=True)):
        matches = [
            (size, step) for own, pitch, step in axes if same(own, size) and same(pitch, stride)
        ]
        if position == repeating_axis:
            matches += _without_repeats(axes, size, stride)
        if not matches and not same(size, 1):
            return tensor
        found.append(matches[0] if matches else (1, 0))
    shape, strides = (tuple(pair[part] for pair in found) for part in (0, 1))
    return uncopied(Tensor(original.storage, shape, strides, original.offset), repeating_axis)


def _without_repeats(
    axes: list[tuple[int, int, int]], size: int, stride: int
) -> list[tuple[int, int]]:
    """The outer of two neighbouring axes that make up one, if the inner is a broadcast."""
    return [
        (outer, step)
        for (outer, _, step), (inner, pitch, inner_step) in pairwise(axes)
        if same(inner_step, 0) and same(pitch, stride) and same(outer * inner, size)
    ]
