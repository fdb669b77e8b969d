"""Lays a weight out for a matmul kernel, once, on the host."""

import numpy as np

from wgpu_ep.dtypes import Array


def pack_lines(lines: Array, padded: int) -> Array:
    """A copy whose last axis is contiguous, and is filled with zeros to the length `padded`."""
    packed = np.zeros((*lines.shape[:-1], padded), lines.dtype)
    depth, block = lines.shape[-1], 64 // lines.itemsize
    # A transposing copy is several times faster in blocks that stay in the cache.
    for start in range(0, depth, block):
        stop = min(start + block, depth)
        packed[..., start:stop] = lines[..., start:stop]
    return packed
