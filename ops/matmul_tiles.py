"""Tile shapes of the integer matmul kernels, and the choice among them.

The hardware shapes and their thresholds follow measurements on an NVIDIA H200: the smallest tile
wins at 128 rows and 64x64 from 1,024 rows, where 128x128 matrix tiles draw level at 4,096.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Literal

from wgpu_ep.target import Target
from wgpu_ep.tracing import round_up


@dataclass(frozen=True)
class Tile:
    """The outputs of a workgroup, and those of one invocation (of one subgroup, for matrices)."""

    family: Literal["dp4a", "direct", "matrix"]
    rows: int
    columns: int
    own_rows: int
    own_columns: int
    slab: int  # bytes of depth in each step

    @property
    def name(self) -> str:
        family: str = self.family
        if family == "direct":
            family = "dp4a-vector" if self.slab > 16 else "dp4a-direct"
        return f"{family} {self.rows}x{self.columns}"


def _vector(rows: int, columns: int, own_columns: int, lanes: int) -> Tile:
    return Tile("direct", rows, columns, rows, own_columns, 16 * lanes)


# Each list is (most rows, tile), in rising order. The last entry serves any number of rows.
Ladder = list[tuple[int, Tile]]

_FEW_ROWS: Ladder = [(1, _vector(1, 8, 1, 16)), (16, _vector(4, 8, 1, 16))]
_DP4A: Ladder = [(512, Tile("dp4a", 16, 32, 2, 2, 128)), (0, Tile("dp4a", 64, 64, 4, 4, 64))]
_MATRIX: Ladder = [
    (512, Tile("matrix", 32, 32, 16, 16, 256)),
    (4095, Tile("matrix", 64, 64, 32, 32, 128)),
    (0, Tile("matrix", 128, 128, 64, 32, 128)),
]
# Eight invocations are one SIMD register of lavapipe. More than that halves its speed. The bytes of
# two columns fit AVX2's sixteen registers.
_SOFTWARE: Ladder = [
    (1, _vector(1, 32, 4, 1)),
    (0, _vector(8, 16, 2, 1)),
]


_OTHERS = (
    Tile("dp4a", 32, 32, 2, 4, 128),
    Tile("dp4a", 128, 128, 8, 8, 32),
    Tile("matrix", 16, 32, 16, 16, 256),
    Tile("matrix", 128, 64, 64, 32, 128),
    _vector(8, 8, 1, 16),
    _vector(2, 4, 1, 32),
)
# Row counts that `wgpu-ep tune` times. Each stands for those nearer to it than to the others.
TUNED_ROWS = (1, 16, 128, 1024, 4096)


def size_class(rows: int) -> str:
    pairs = itertools.pairwise(TUNED_ROWS)
    nearest = next((low for low, high in pairs if rows * rows <= low * high), TUNED_ROWS[-1])
    return f"matmul {nearest}"


def candidates(target: Target) -> list[Tile]:
    """Every tile that is worth timing on a target."""
    listed = [tile for _, tile in (*_FEW_ROWS, *_DP4A, *_MATRIX)] + list(_OTHERS)
    tiles = [tile for _, tile in _SOFTWARE] if target.software else []
    tiles += [tile for tile in listed if tile.family != "matrix"]
    if target.matrix:
        on_matrices = [_on_matrices(tile, target) for tile in listed if tile.family == "matrix"]
        tiles = on_matrices + ([] if target.matrix_forced else tiles)
    return list({tile.name: tile for tile in tiles if _fit(tile, target, 64)}.values())


def choose_tile(target: Target, rows: int, depth_multiple: int) -> Tile:
    """`depth_multiple` is a power of two, at least 64, that divides the padded depth."""
    ladder = _ladder(target)
    if target.tuned:
        name = target.tuned.get(size_class(rows))
        ladder = [(0, tile) for tile in candidates(target) if tile.name == name] or ladder
    fitted = ((most, _fit(tile, target, depth_multiple)) for most, tile in ladder)
    *smaller, (_, largest) = [(most, tile) for most, tile in fitted if tile]
    return next((tile for most, tile in smaller if rows <= most), largest)


def _ladder(target: Target) -> Ladder:
    if target.matrix is None:
        return _SOFTWARE if target.software else _FEW_ROWS + _DP4A
    tiles = [(rows, _on_matrices(tile, target)) for rows, tile in _MATRIX]
    return tiles if target.matrix_forced else _FEW_ROWS + tiles


def _on_matrices(tile: Tile, target: Target) -> Tile:
    """The tile in whole matrices of this adapter, on at most 256 invocations."""
    shape = target.matrix
    assert shape is not None
    down, across = tile.rows // tile.own_rows, tile.columns // tile.own_columns
    while down * across * shape.subgroup_size > 256:
        down, across = (down, across // 2) if across > down else (down // 2, across)
    # Emulated matrices are slow to compile, and float ones need integer sums beside their own.
    most = 2 if target.software or shape.element != "i8" else 4
    own_rows = min(round_up(tile.own_rows, shape.m), most * shape.m)
    own_columns = min(round_up(tile.own_columns, shape.n), most * shape.n)
    slab = min(tile.slab, 8 * shape.k)
    return Tile("matrix", down * own_rows, across * own_columns, own_rows, own_columns, slab)


def _fit(tile: Tile, target: Target, depth_multiple: int) -> Tile | None:
    """The tile with the deepest slab that divides the depth and fits workgroup memory."""
    if tile.family == "direct":
        return tile
    element_bytes, results, least = 1, 0, 16
    if tile.family == "matrix" and (shape := target.matrix):
        subgroups = tile.rows * tile.columns // (tile.own_rows * tile.own_columns)
        element_bytes = {"i8": 1, "f16": 2, "f32": 4}[shape.element]
        results, least = 4 * subgroups * shape.m * shape.n, max(shape.k, 16)
    slab = min(tile.slab, depth_multiple)
    while slab >= least:
        staged = (tile.rows + tile.columns) * (slab * element_bytes + 16)
        if staged + results + 64 <= target.workgroup_bytes:
            return replace(tile, slab=slab)
        slab //= 2
    return None
