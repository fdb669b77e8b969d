"""Times the kernel that a case gets from an ordinary session, by GPU timestamps."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from wgpu_ep.bench.cases import OUTPUT, Case
from wgpu_ep.bench.contenders import open_ours
from wgpu_ep.bench.timing import TURN_SECONDS, Timing, interleave, timed
from wgpu_ep.errors import DeviceError, LimitError
from wgpu_ep.gpu import timers
from wgpu_ep.options import Options
from wgpu_ep.parity.distance import measure

_FLOAT_BOUND = 1e-5
_MOST_REPEATS = 50


@dataclass(frozen=True)
class KernelRow:
    settings: dict[str, int | str]
    kernels: Sequence[str] = ()
    digest: str | None = None
    timing: Timing | None = None
    tops: float | None = None
    gigabytes_a_second: float | None = None
    skipped: str | None = None  # the limit of the device that the case is past

    @property
    def is_wrong(self) -> bool:
        return self.timing is None and self.skipped is None


class Trial:
    """A case that is loaded and has run once. `tuned` stands in for the tiles that are saved."""

    def __init__(
        self, case: Case, options: Options, tuned: Mapping[str, str] | None = None
    ) -> None:
        self.case = case
        self._session = session = open_ours(case.model, options)
        program = session.program
        if not timers.has_timestamps(session.device):
            raise DeviceError(f"{session.device.adapter} has no timestamps to time a kernel with")
        if tuned is not None:
            target = replace(program.planner.target, tuned=tuned)
            program.planner = replace(program.planner, target=target)
        (output,) = session.run([OUTPUT], case.feeds)
        self.digest = hashlib.sha256(np.ascontiguousarray(output).data).hexdigest()[:8]
        actual, expected = case.sample(output)
        error = measure(actual.astype(expected.dtype), expected).relative_l2
        self.is_right = error <= (_FLOAT_BOUND if output.dtype.kind == "f" else 0)
        assert program.latest is not None
        dispatches = program.latest.plan.dispatches
        self._timed = [at for at, d in enumerate(dispatches) if d.stage not in case.preparation]
        self.kernels = [dispatches[at].step.kernel for at in self._timed]
        self._repeats = 1

    def turn(self) -> Sequence[float]:
        """Each turn learns how many repeats fit into the next."""
        session = self._session
        program, graph = session.program, session.loaded.model.graph
        with program.device.using():
            feeds = session.feeds.check(self.case.feeds)
            replay, values = program.prepare(feeds, graph.outputs)
            encoder = replay.begin(values)
            stamps = timers.Timestamps(replay, self._repeats)
            stamps.record(encoder)
            timers.submit(program.device, encoder.finish())
            _, waited = timed(lambda: timers.wait(program.device))
            seconds = np.diff(stamps.read()).reshape(-1, self._repeats)
        self._repeats = int(np.clip(self._repeats * TURN_SECONDS / waited, 1, _MOST_REPEATS))
        return list(seconds[self._timed].sum(axis=0))

    def row(self, timing: Timing | None) -> KernelRow:
        row = KernelRow(self.case.settings, self.kernels, self.digest, timing)
        if timing is None or not timing.median_ms:
            return row
        return replace(
            row,
            tops=self.case.operations / timing.median_ms / 1e9,
            gigabytes_a_second=self.case.least_bytes / timing.median_ms / 1e6,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()


def time_case(case: Case, options: Options, rounds: int) -> KernelRow:
    try:
        trial = Trial(case, options)
    except LimitError as error:
        return KernelRow(case.settings, skipped=str(error))
    with trial:
        if not trial.is_right:
            return trial.row(None)
        return trial.row(interleave({trial: trial.turn}, rounds)[trial])
