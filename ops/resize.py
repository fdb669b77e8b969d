"""Resize, one axis at a time. The host works out which elements each result mixes, and how much."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from wgpu_ep.dtypes import FLOAT32, FLOATS, INT32, Array
from wgpu_ep.errors import UnsupportedError
from wgpu_ep.expression import COLUMN, ROW
from wgpu_ep.lowering import Lowering, require, require_shape, resolve_axes
from wgpu_ep.ops.assembly import requested_shape
from wgpu_ep.ops.folds import fold_rows
from wgpu_ep.registry import operator, with_attributes_of
from wgpu_ep.tensor import Shape, Tensor, coordinates


@dataclass(frozen=True, kw_only=True)
class _Sampling:
    mode: Literal["nearest", "linear", "cubic"] = "nearest"
    coordinate_transformation_mode: Literal[
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
    ] = "half_pixel"
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = (
        "round_prefer_floor"
    )
    antialias: int = 0
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0

    def centers(self, old: int, new: int, scale: float) -> Array:
        """Where each result lies in the input. float32 settles ties as onnxruntime does."""
        at, name = np.arange(new, dtype=FLOAT32), self.coordinate_transformation_mode
        if name == "asymmetric":
            return at / scale
        if name == "align_corners" or (name == "pytorch_half_pixel" and new == 1):
            return at * (old - 1) / max(new - 1, 1)
        shift = old / 2 * (1 - new / (old * scale)) if name == "half_pixel_symmetric" else 0
        return (at + 0.5) / scale - 0.5 + shift

    def nearest(self, centers: Array) -> Any:
        name = self.nearest_mode
        if name in ("floor", "round_prefer_ceil"):
            return np.floor(centers + (0 if name == "floor" else 0.5))
        return np.ceil(centers - (0 if name == "ceil" else 0.5))

    def narrowing(self, scale: float) -> float:
        return min(scale, 1) if self.antialias else 1

    def weight(self, distance: Array) -> Any:
        if self.mode == "linear":
            return np.maximum(1 - distance, 0)
        near = ((self.cubic_coeff_a + 2) * distance - (self.cubic_coeff_a + 3)) * distance**2 + 1
        far = self.cubic_coeff_a * (((distance - 5) * distance + 8) * distance - 4)
        return np.select([distance <= 1, distance < 2], [near, far])


def _count_taps(sampling: _Sampling, scale: Array) -> int:
    reach = {"nearest": 0, "linear": 1, "cubic": 2}[sampling.mode]
    return max(2 * math.ceil(reach / sampling.narrowing(scale.item())), 1)


def _taps(sampling: _Sampling, old: int, new: int, scale: Array) -> tuple[Array, Array]:
    """[new, taps] positions, some of them outside the input, and [new, 1] centers."""
    centers, taps = sampling.centers(old, new, scale.item())[:, None], _count_taps(sampling, scale)
    if sampling.mode == "nearest":
        return sampling.nearest(centers), centers
    return np.floor(centers) + np.arange(1 - taps // 2, 1 + taps // 2), centers


def _positions(sampling: _Sampling, old: int, new: int, scale: Array) -> Array:
    return _taps(sampling, old, new, scale)[0].clip(0, old - 1).astype(INT32)


def _weights(sampling: _Sampling, old: int, new: int, scale: Array) -> Array:
    positions, centers = _taps(sampling, old, new, scale)
    weights = sampling.weight(np.abs(positions - centers) * sampling.narrowing(scale.item()))
    if sampling.exclude_outside:
        weights *= (positions >= 0) & (positions < old)
    return np.asarray(weights / weights.sum(1, keepdims=True), FLOAT32)


def _scales_of_sizes(old: Shape, new: Shape, policy: str) -> Array:
    ratios = np.divide(new, old, dtype=FLOAT32)
    if policy == "stretch":
        return np.asarray(ratios)
    return np.full_like(ratios, ratios.min() if policy == "not_larger" else ratios.max())


def _scaled_sizes(old: Shape, scales: Array, rounding: float) -> Array:
    require(bool(np.all((scales > 0) & (scales < 2**31))), f"scales {scales} are out of range")
    return np.asarray(np.array(old, FLOAT32) * scales + rounding, np.int64)


def _is_one(scale: Array) -> Any:
    return scale == 1


def _resize(
    graph: Lowering,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: Sequence[int] | None = None,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    **attributes: Any,
) -> Tensor:
    """`roi` and `extrapolation_value` concern tf_crop_and_resize only."""
    sampling, policy = _Sampling(**attributes), keep_aspect_ratio_policy
    if sampling.mode != "nearest" and x.dtype not in FLOATS:
        raise UnsupportedError(f"it interpolates {x.dtype}")
    chosen = range(x.rank) if axes is None else resolve_axes(axes, x.rank)
    old = tuple(x.shape[axis] for axis in chosen)
    if sizes is not None and sizes.size != 0:
        require_shape("sizes", sizes, (len(old),))
        new = requested_shape(graph, sizes)
        scales = graph.host(_scales_of_sizes, old, new, policy, shape=sizes.shape)
        if policy != "stretch":
            new = requested_shape(graph, graph.host(_scaled_sizes, old, scales, 0.5))
    else:
        require(scales is not None, "it has neither scales nor sizes")
        assert scales is not None
        require_shape("scales", scales, (len(old),))
        new = requested_shape(graph, graph.host(_scaled_sizes, old, scales, 0))
    for at, axis in enumerate(chosen):
        scale = scales.picked(0, at)
        if old[at] != new[at] or not graph.integer(graph.host(_is_one, scale, shape=())):
            require(old[at] > 0 and new[at] > 0, f"axis {axis} is empty before or after")
            x = _resample(graph, x, axis, new[at], scale, sampling)
    return x


operator("Resize", since=11)(with_attributes_of(_Sampling, _resize))


def _resample(
    graph: Lowering, x: Tensor, axis: int, new: int, scale: Tensor, sampling: _Sampling
) -> Tensor:
    old, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    shape = (*x.shape[:axis], new, *x.shape[axis + 1 :])
    taps = graph.integer(graph.host(_count_taps, sampling, scale, shape=()))
    positions = graph.host(_positions, sampling, old, new, scale, shape=(new, taps))
    nearest = sampling.mode == "nearest"
    sizes = math.prod(x.shape[:axis]), new, inner
    outer, place, within = coordinates(sizes) if nearest else coordinates(sizes, ROW)
    source = positions.at(place) if nearest else positions.element(place, COLUMN)
    value = x.at((outer * old + source.to("u32")) * inner + within)
    if not nearest:
        weights = graph.host(_weights, sampling, old, new, scale, shape=(new, taps))
        value = fold_rows(graph, "sum", value * weights.element(place, COLUMN), shape, taps).at()
    return graph.map(x.dtype, shape, value)
