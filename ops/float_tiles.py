"""Tile shapes of the float matmul kernels, and the choice among them.

The hardware shapes are those that were measured for the integer kernels, with a quad of floats in
place of 16 bytes. The software ones were measured on lavapipe.
"""

from dataclasses import dataclass

from wgpu_ep.target import Target


@dataclass(frozen=True)
class FloatTile:
    """The outputs of a workgroup, and those of one invocation."""

    rows: int
    columns: int
    own_rows: int
    own_columns: int
    quads: int = 1  # of the depth, that an invocation takes in each step
    lanes: int = 1  # invocations that share the depth of one output

    @property
    def is_staged(self) -> bool:
        return self.own_rows < self.rows

    @property
    def slab(self) -> int:
        """The bytes of depth in each step."""
        return 16 * self.quads

    @property
    def name(self) -> str:
        family = "staged" if self.is_staged else "vector" if self.lanes > 1 else "direct"
        return f"{family} {self.rows}x{self.columns}"


# Each list is (most rows, tile), in rising order. The last entry serves any number of rows.
_HARDWARE = [
    (1, FloatTile(1, 8, 1, 2, lanes=16)),
    (16, FloatTile(4, 8, 4, 2, lanes=16)),
    (512, FloatTile(16, 32, 2, 2, quads=8)),
    (0, FloatTile(64, 64, 4, 4, quads=4)),
]
_SOFTWARE = [
    (1, FloatTile(1, 64, 1, 4)),
    (4, FloatTile(4, 64, 4, 4)),
    (0, FloatTile(16, 32, 16, 4)),
]


def choose_float_tile(target: Target, rows: int) -> FloatTile:
    *smaller, (_, largest) = _SOFTWARE if target.software else _HARDWARE
    return next((tile for most, tile in smaller if rows <= most), largest)
