"""Times several things in turns, so that a slow spell of the machine falls on all of them."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias, TypeVar

import numpy as np

Key = TypeVar("Key")
# Takes one turn, and gives the seconds of each call in it.
Turn: TypeAlias = Callable[[], Sequence[float]]

TURN_SECONDS = 0.05


@dataclass(frozen=True)
class Timing:
    median_ms: float
    low_ms: float  # the quartiles
    high_ms: float
    calls: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        low, median, high = np.percentile(np.multiply(seconds, 1e3), (25, 50, 75)).tolist()
        return cls(median, low, high, len(seconds))

    @property
    def spread(self) -> float:
        """The distance between the quartiles, as a share of the median."""
        return (self.high_ms - self.low_ms) / self.median_ms if self.median_ms else 0.0


def timed(call: Callable[[], Key]) -> tuple[Key, float]:
    start = time.perf_counter()
    result = call()
    return result, time.perf_counter() - start


def burst(call: Callable[[], object]) -> Turn:
    """A turn of calls in a row. The first only warms the caches, unless it fills the turn."""

    def turn() -> list[float]:
        seconds = [timed(call)[1]]
        while sum(seconds) < TURN_SECONDS:
            seconds.append(timed(call)[1])
        return seconds[1:] or seconds

    return turn


def interleave(turns: Mapping[Key, Turn], rounds: int) -> dict[Key, Timing]:
    """Each round starts one place further on, so that nothing always comes first."""
    keys = list(turns)
    samples: dict[Key, list[float]] = defaultdict(list)
    for number in range(rounds):
        for place in range(len(keys)):
            key = keys[(number + place) % len(keys)]
            samples[key] += turns[key]()
    return {key: Timing.of(samples[key]) for key in keys}
