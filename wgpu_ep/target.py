"""What the planner knows of a device. Planning needs no adapter."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class MatrixShape:
    """One multiplication of a subgroup: [m, k] by [k, n]."""

    element: Literal["i8", "f16", "f32"]
    m: int
    n: int
    k: int
    subgroup_size: int
    # The adapter has several subgroup sizes, and the shader must ask for this one.
    pinned: bool = False


@dataclass(frozen=True)
class Target:
    """The defaults are WebGPU's default limits, on a hardware GPU with no optional feature."""

    software: bool = False
    matrix: MatrixShape | None = None
    # Use matrix tiles even for the few rows where the matrix-vector kernel is faster.
    matrix_forced: bool = False
    # The runtime adds no bounds checks, so every access to a buffer clamps its own index.
    unchecked: bool = False
    workgroup_bytes: int = 16384
    storage_buffers: int = 8
    uniform_buffers: int = 12
    # A power of two. A larger tensor is split over several buffers of this size.
    binding_bytes: int = 128 << 20
    # Tile names by `ops.matmul_tiles.size_class`, where measurement has replaced the default.
    tuned: Mapping[str, str] = field(default_factory=dict, compare=False)
