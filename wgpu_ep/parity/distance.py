"""How far one tensor is from another, and how far it may be."""

import math
from dataclasses import dataclass

import numpy as np

from wgpu_ep.dtypes import Array
from wgpu_ep.tensor import describe

_CHUNK = 1 << 18  # elements that are widened to float64 at once
# A single element may be further out than the tensor as a whole: errors have tails.
_PEAK_FACTOR = 10


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    actual: float
    expected: float


@dataclass(frozen=True)
class Distance:
    max_abs: float
    relative_l2: float
    cosine: float
    differing: int  # elements that are not equal
    worst: Element | None
    # A difference that no tolerance covers: in shape, in type, or in a NaN or infinity.
    problem: str | None = None
    # The reference's root mean square and greatest magnitude, which scale a tolerance.
    typical: float = 0.0
    peak: float = 0.0


@dataclass(frozen=True)
class Limit:
    relative_l2: float = 0.0
    max_abs: float = 0.0

    @staticmethod
    def of(distance: Distance, rtol: float, atol: float) -> "Limit":
        absolute = atol / distance.typical if distance.typical else math.inf if atol else 0.0
        return Limit(rtol + absolute, _PEAK_FACTOR * rtol * distance.peak + atol)

    def admits(self, distance: Distance) -> bool:
        within = distance.relative_l2 <= self.relative_l2 and distance.max_abs <= self.max_abs
        return within and not distance.problem

    def widened(self, noise: Distance) -> "Limit":
        """Also admit twice the distance that rounding has been seen to cause."""
        if noise.problem:
            return self
        return Limit(
            max(self.relative_l2, 2 * noise.relative_l2), max(self.max_abs, 4 * noise.max_abs)
        )


def is_numeric(value: object) -> bool:
    """False for the strings, sequences and maps that only nodes on the CPU can give."""
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def unlike(problem: str, worst: Element | None = None, differing: int = 0) -> Distance:
    return Distance(math.inf, math.inf, math.nan, differing, worst, problem)


def measure(actual: Array, expected: Array) -> Distance:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        ours, theirs = (f"{each.dtype} {describe(each.shape)}" for each in (actual, expected))
        return unlike(f"it is {ours}, but should be {theirs}")

    def element(position: int) -> Element:
        index = tuple(map(int, np.unravel_index(position, expected.shape)))
        return Element(index, actual[index].item(), expected[index].item())

    unequal = (actual != expected).reshape(-1)
    skipped = np.zeros(expected.size, bool)
    if expected.dtype.kind == "f":
        unequal &= ~(np.isnan(actual) & np.isnan(expected)).reshape(-1)
        misplaced = unequal & ~(np.isfinite(actual) & np.isfinite(expected)).reshape(-1)
        if count := np.count_nonzero(misplaced):
            problem = f"NaN or infinity is out of place in {count} of {expected.size} elements"
            return unlike(problem, element(int(misplaced.argmax())), int(count))
        # A mask's fill, near the type's limit, would hide any error in the other elements.
        ordinary = np.abs(expected) < np.finfo(expected.dtype).max / 4
        skipped = ~unequal & ~ordinary.reshape(-1)

    flat = actual.reshape(-1), expected.reshape(-1)
    sums, max_abs, peak, worst = np.zeros(4), 0.0, 0.0, int(unequal.argmax()) if unequal.size else 0
    for start in range(0, expected.size, _CHUNK):
        part = slice(start, start + _CHUNK)
        x, y = (np.where(skipped[part], 0, each[part]).astype(np.float64) for each in flat)
        error = np.abs(x - y)
        sums += np.square(error).sum(), np.square(x).sum(), np.square(y).sum(), (x * y).sum()
        peak = max(peak, float(np.abs(y).max()))
        if error.max() > max_abs:
            max_abs, worst = float(error.max()), start + int(error.argmax())

    error_norm, our_norm, their_norm = map(math.sqrt, sums[:3])
    differing = int(np.count_nonzero(unequal))
    if differing and expected.dtype.kind != "f":
        max_abs = max(max_abs, 1.0)  # float64 cannot tell all 64-bit integers apart
    return Distance(
        max_abs,
        error_norm / their_norm if their_norm else math.inf if error_norm else 0.0,
        float(sums[3] / (our_norm * their_norm) if our_norm and their_norm else not differing),
        differing,
        element(worst) if differing else None,
        typical=their_norm / math.sqrt(max(expected.size, 1)),
        peak=peak,
    )
