"""`bench MODEL`: whole calls, NumPy in to NumPy out, beside the peers."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from wgpu_ep.bench.check import Check, Reference
from wgpu_ep.bench.contenders import Contender, Lineup, enter, excused, open_ours
from wgpu_ep.bench.overheads import (
    MemoryUse,
    NewLengths,
    measure_memory,
    measure_new_lengths,
    measure_run_model,
)
from wgpu_ep.bench.report import Entry, Machine
from wgpu_ep.bench.timing import Timing, Turn, burst, interleave, timed
from wgpu_ep.dtypes import Array
from wgpu_ep.models.store import Progress, silent
from wgpu_ep.parity.inputs import make_inputs
from wgpu_ep.profiling import Profile

_SEED = 0


@dataclass
class CallRow:
    contender: str
    first_call_ms: float | None = None
    check: Check | None = None
    timing: Timing | None = None  # None if it failed or was wrong
    ratio: float | None = None  # its median over ours
    failure: str | None = None


@dataclass(frozen=True)
class ShapeResult:
    shape: str  # of the model's first input
    rows: list[CallRow]
    memory: MemoryUse | None


@dataclass
class ModelReport:
    model: str
    machine: Machine
    contenders: list[Entry]
    shapes: list[ShapeResult] = field(default_factory=list)
    new_lengths: NewLengths | None = None
    run_model_extra_ms: float | None = None

    @property
    def is_right(self) -> bool:
        """Whether our own result on the model passed its check at every shape."""
        return all(each.rows[0].timing for each in self.shapes)


def bench_model(
    lineup: Lineup,
    shapes: Sequence[tuple[int, int]],
    rounds: int,
    *,
    overheads: bool = True,
    profiles: dict[str, Profile] | None = None,
    progress: Progress = silent,
) -> ModelReport:
    """Time each (batch, length). `profiles`, if given, gains a profile of ours for each."""
    machine = Machine.open(lineup.options)
    entered = enter(lineup, progress)
    report = ModelReport(lineup.model, machine, list(map(Entry.of, entered)))
    contenders = [each for each in entered if each.session]
    ours = contenders[0]
    references = {path: Reference(path) for path in {each.path for each in contenders}}

    def feeds_at(batch: int, length: int, path: Path = ours.path) -> dict[str, Array]:
        return make_inputs(references[path].model, {"batch": batch, "sequence": length}, _SEED)

    # A model with fixed axes gets the same inputs at several shapes, and is timed once.
    for label, shape in {_label(feeds_at(*shape)): shape for shape in shapes}.items():
        feeds = {path: feeds_at(*shape, path) for path in references}
        progress(f"Checking {label}")
        rows, turns = _check(contenders, references, feeds)
        progress(f"Timing {label}")
        for position, timing in interleave(turns, rounds).items():
            rows[position].timing = timing
        for row in rows:
            if row.timing and rows[0].timing:
                row.ratio = row.timing.median_ms / rows[0].timing.median_ms
        memory = measure_memory(ours.path, lineup.options, feeds[ours.path]) if overheads else None
        report.shapes.append(ShapeResult(label, rows, memory))
        if profiles is not None:
            profiles[label] = ours.session.profile(feeds[ours.path])

    if overheads:
        progress("Timing new lengths and run_model")
        batch, length = min(shapes, key=lambda shape: shape[0] * shape[1])
        longest = max(length for _, length in shapes)
        with open_ours(ours.path, lineup.options) as fresh:
            at_length = functools.partial(feeds_at, batch)
            report.new_lengths = measure_new_lengths(fresh, at_length, length, longest)
        report.run_model_extra_ms = measure_run_model(
            ours.session, ours.path, feeds_at(batch, length), rounds
        )
    return report


def _label(feeds: dict[str, Array]) -> str:
    return "x".join(str(size) for array in list(feeds.values())[:1] for size in array.shape) or "-"


def _check(
    contenders: Sequence[Contender],
    references: dict[Path, Reference],
    feeds: dict[Path, dict[str, Array]],
) -> tuple[list[CallRow], dict[int, Turn]]:
    """A row for each contender, and a turn for each whose first result is right."""
    rows, turns = [], {}
    expected = functools.cache(lambda path: references[path].run(feeds[path]))
    for position, contender in enumerate(contenders):
        row, path = CallRow(contender.name), contender.path
        call = functools.partial(contender.session.run, None, feeds[path])
        with excused(position > 0) as failures:
            outputs, seconds = timed(call)
            row.first_call_ms = seconds * 1e3
            row.check = references[path].check(outputs, expected(path), contender.is_ours)
            if row.check.passed:
                turns[position] = burst(call)
        row.failure = next(iter(failures), None)
        rows.append(row)
    return rows, turns
