"""Round float weights to the integer layouts of the quantized operators."""

from typing import NamedTuple

import numpy as np

from wgpu_ep.models.graph import Array


class Quantized(NamedTuple):
    """Stands for `(values - zero_point) * scale`."""

    values: Array
    scale: Array
    zero_point: Array


def quantize_bytes(weight: Array, *, signed: bool, per_column: bool) -> Quantized:
    """int8 is symmetric in [-127, 127]; uint8 spans the weight's range, widened to hold zero."""
    axis = 0 if per_column else None
    low, high = weight.min(axis, initial=0), weight.max(axis, initial=0)
    if signed:
        scale = _nonzero(np.maximum(-low, high) / 127)
        zero_point = np.zeros_like(scale)
    else:
        scale = _nonzero((high - low) / 255)
        zero_point = np.rint(-low / scale)
    dtype = np.int8 if signed else np.uint8
    values = _round_to_levels(weight / scale, zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Quantized(values.astype(dtype), scale, np.asarray(zero_point, dtype))


def quantize_blocks(weight: Array, bits: int, block_size: int) -> tuple[Array, Array]:
    """A [K, N] weight as MatMulNBits' B, [N, blocks, bytes], and scales, [N, blocks].

    The zero point is the operator's default, the middle level. That leaves one more level below
    zero than above, so each scale takes the sign that puts its block's largest value there.
    """
    rows = np.pad(weight.T, ((0, 0), (0, -len(weight) % block_size)))
    blocks = rows.reshape(len(rows), -1, block_size)
    middle = 1 << (bits - 1)
    largest = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    scales = _nonzero(largest / -middle)
    levels = _round_to_levels(blocks / scales, middle, 0, 2 * middle - 1).astype(np.uint8)
    per_byte = 8 // bits
    packed = levels[..., ::per_byte].copy()
    for slot in range(1, per_byte):
        packed |= levels[..., slot::per_byte] << (slot * bits)
    return packed, scales[..., 0]


def _nonzero(scale: Array) -> Array:
    """An all-zero column has no range, and any scale represents it."""
    return np.where(scale == 0, 1, scale).astype(np.float32)


def _round_to_levels(steps: Array, zero_point: Array | int, lowest: int, highest: int) -> Array:
    """Works in place, since the largest weights take over 100 MB."""
    np.rint(steps, out=steps)
    steps += zero_point
    np.clip(steps, lowest, highest, out=steps)
    return steps
