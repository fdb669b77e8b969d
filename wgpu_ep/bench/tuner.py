"""Times every tile of the integer matmul at one row count, and picks the fastest."""

import contextlib
from dataclasses import dataclass

from wgpu_ep.bench.cases import matmul_case
from wgpu_ep.bench.kernels import Trial
from wgpu_ep.bench.timing import Turn, interleave
from wgpu_ep.devices import open_device
from wgpu_ep.errors import DeviceError
from wgpu_ep.ops.matmul_tiles import candidates, size_class
from wgpu_ep.options import Options

_DEFAULT = "default"
_LEAST_GAIN = 1.05  # a smaller one is as likely to be noise


@dataclass(frozen=True)
class Contest:
    rows: int
    default: str
    milliseconds: dict[str, float]  # by tile, the fastest first

    @property
    def winner(self) -> str:
        fastest = next(iter(self.milliseconds))
        gains = self.milliseconds[self.default] >= _LEAST_GAIN * self.milliseconds[fastest]
        return fastest if gains else self.default


def run_contest(rows: int, width: int, options: Options, rounds: int) -> Contest:
    """On both products of a feed-forward layer: one has many columns, the other a long depth."""
    cases = [matmul_case(rows, 4 * width, width), matmul_case(rows, width, 4 * width)]
    names = [tile.name for tile in candidates(open_device(options).target)]
    with contextlib.ExitStack() as stack:

        def trials(tuned: dict[str, str]) -> list[Trial]:
            return [stack.enter_context(Trial(case, options, tuned)) for case in cases]

        defaults = trials({})
        default = next((name for name in names if _all_use(defaults, name)), _DEFAULT)
        entrants = {default: defaults}
        entrants |= {name: trials({size_class(rows): name}) for name in names if name != default}
        turns: dict[tuple[str, Trial], Turn] = {}
        for name, pair in entrants.items():
            for trial, usual in zip(pair, defaults, strict=True):
                if not trial.is_right or trial.digest != usual.digest:
                    raise DeviceError(f"tile {name} gave a wrong product at {rows} rows")
                turns[name, trial] = trial.turn
        timings = interleave(turns, rounds)
    totals = {
        name: sum(timings[name, trial].median_ms for trial in pair)
        for name, pair in entrants.items()
    }
    return Contest(rows, default, dict(sorted(totals.items(), key=lambda item: item[1])))


def _all_use(trials: list[Trial], tile: str) -> bool:
    return all(tile in trial.kernels for trial in trials)
