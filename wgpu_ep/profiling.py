"""Breaks one call down: GPU time for each dispatch, and the host's time beside it.

A profiled call takes its own way through the replay, so an ordinary call pays nothing for this.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from wgpu_ep.executor import Executor
from wgpu_ep.gpu import timers
from wgpu_ep.lowering import Source
from wgpu_ep.program import Program
from wgpu_ep.resident import Feed

_CPU_NODES = "CPU nodes"
_OVERHEAD = "profiler"


class HostSpan(NamedTuple):
    phase: str
    start: float  # on the clock of `time.perf_counter`
    seconds: float


class DispatchSpan(NamedTuple):
    kernel: str
    stage: str
    sources: tuple[Source, ...]  # the nodes that were fused into it
    start: float
    seconds: float

    @property
    def node(self) -> str:
        first, *fused = self.sources
        return first.name + (f" (+{len(fused)} fused)" if fused else "")


class Total(NamedTuple):
    name: str
    dispatches: int
    seconds: float
    kernels: tuple[str, ...]


@dataclass
class Profile:
    """`dispatches` is empty on a device without timestamps."""

    adapter: str
    host: list[HostSpan] = field(default_factory=list)
    dispatches: list[DispatchSpan] = field(default_factory=list)

    @property
    def gpu_seconds(self) -> float:
        return sum(each.seconds for each in self.dispatches)

    def host_seconds(self) -> dict[str, float]:
        """By phase: plan, upload, record, wait and copy, and nodes that ran on the CPU if any."""
        totals: dict[str, float] = defaultdict(float)
        for span in self.host:
            totals[span.phase] += span.seconds
        totals.pop(_OVERHEAD, None)
        return dict(totals)

    def by_stage(self) -> list[Total]:
        return self._totals(lambda each: each.stage)

    def by_node(self) -> list[Total]:
        """A fused dispatch goes under its first node, since its time cannot be divided."""
        return self._totals(lambda each: each.node)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.host.append(HostSpan(name, start, time.perf_counter() - start))

    def _totals(self, key: Callable[[DispatchSpan], str]) -> list[Total]:
        groups: dict[str, list[DispatchSpan]] = defaultdict(list)
        for each in self.dispatches:
            groups[key(each)].append(each)
        totals = [
            Total(
                name,
                len(spans),
                sum(span.seconds for span in spans),
                tuple(dict.fromkeys(span.kernel for span in spans)),
            )
            for name, spans in groups.items()
        ]
        return sorted(totals, key=lambda total: -total.seconds)


def profile_run(
    executor: Executor,
    feeds: dict[ir.Value, Any],
    outputs: Sequence[ir.Value],
    resident: Sequence[ir.Value],
) -> tuple[list[Any], Profile]:
    """`executor.run(feeds, outputs, resident)`, with the profile of that call."""
    profile = Profile(str(executor.programs[0].device.adapter) if executor.programs else "no GPU")
    since = time.perf_counter()

    def note_cpu_nodes() -> None:
        if executor.whole is None:
            profile.host.append(HostSpan(_CPU_NODES, since, time.perf_counter() - since))

    def run_partition(program: Program, *arguments: Any) -> list[Any]:
        nonlocal since
        note_cpu_nodes()
        arrays = _profile_program(profile, program, *arguments)
        since = time.perf_counter()
        return arrays

    results = executor.run(feeds, outputs, resident, run_partition)
    note_cpu_nodes()
    return results, profile


def _profile_program(
    profile: Profile,
    program: Program,
    feeds: Mapping[ir.Value, Feed],
    outputs: Sequence[ir.Value],
    resident: Sequence[ir.Value],
) -> list[Any]:
    device = program.device
    with device.using():
        with profile.phase("plan"):
            replay, values = program.prepare(feeds, outputs, resident)
        with profile.phase("upload"):
            encoder = replay.begin(values)
        dispatches = replay.plan.dispatches
        stamps = timers.Timestamps(replay) if timers.has_timestamps(device) else None
        # Stamped passes cost several times as much to record as the one pass of an ordinary call.
        # So that pass is recorded for its time alone, and the stamped ones run in its place.
        with profile.phase("record"):
            plain = replay.encoder() if stamps else encoder
            replay.record(plain, 0, len(dispatches))
            commands = plain.finish()
        if stamps:
            with profile.phase(_OVERHEAD):
                stamps.record(encoder)
                commands = encoder.finish()
        with profile.phase("wait"):
            timers.submit(device, commands)
            timers.wait(device)
        waited = profile.host[-1]
        with profile.phase("copy"):
            arrays = replay.finish(replay.encoder(), values)
        spans = stamps.read().tolist() if stamps else []
    # WebGPU does not relate its clock to the host's, so the GPU's work is placed by its end.
    origin = waited.start + waited.seconds - max((end for _, end in spans), default=0.0)
    profile.dispatches += [
        DispatchSpan(each.step.kernel, each.stage, each.sources, origin + start, end - start)
        for each, (start, end) in zip(dispatches, spans, strict=False)
    ]
    return arrays


def write_trace(profiles: Iterable[Profile], path: str | os.PathLike[str]) -> None:
    """Write calls as one Chrome trace, which chrome://tracing and Perfetto open."""
    profiles = list(profiles)
    origin = min((span.start for each in profiles for span in each.host), default=0.0)
    host, gpu = 0, 1

    def event(track: int, name: str, kind: str, span: HostSpan | DispatchSpan) -> dict[str, Any]:
        times = {"ts": (span.start - origin) * 1e6, "dur": span.seconds * 1e6}
        return {"name": name, "cat": kind, "ph": "X", "pid": 0, "tid": track, **times}

    events = [
        {"name": "thread_name", "ph": "M", "pid": 0, "tid": track, "args": {"name": name}}
        for track, name in ((host, "host"), (gpu, profiles[0].adapter if profiles else "GPU"))
    ]
    for profile in profiles:
        events += [event(host, span.phase, "host", span) for span in profile.host]
        for span in profile.dispatches:
            details = {"args": {"kernel": span.kernel, "nodes": list(map(str, span.sources))}}
            events.append(event(gpu, span.node, span.stage, span) | details)
    Path(path).write_text(json.dumps(events), encoding="utf-8")
