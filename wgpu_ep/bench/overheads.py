"""What a call costs beside its GPU time: host time, `run_model`'s look-up, and memory."""

import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from wgpu_ep.bench.contenders import open_ours
from wgpu_ep.bench.timing import interleave
from wgpu_ep.dtypes import Array
from wgpu_ep.gpu.device import Device
from wgpu_ep.gpu.meter import Traffic, metered
from wgpu_ep.options import Options
from wgpu_ep.run import run_model
from wgpu_ep.session import InferenceSession

_NEW_LENGTHS = 12
_PAIRS_A_ROUND = 5


@dataclass(frozen=True)
class MemoryUse:
    """In bytes. Buffers only grow, so what is held after a call is its peak."""

    peak: int
    weights: int
    pool: int
    staging: int
    live_activations: int

    @property
    def ratio(self) -> float:
        return self.peak / max(self.weights + self.live_activations, 1)


@dataclass(frozen=True)
class NewLengths:
    lengths: list[int]
    repeated_ms: float  # the median host time of the second call at each
    extra_ms: list[float]  # what the first call at each took beyond the second
    plans_made: int
    shaders_compiled: int


def host_cost(device: Device, call: Callable[[], object]) -> Traffic:
    with metered(device) as traffic:
        call()
    return traffic


def measure_memory(path: Path, options: Options, feeds: dict[str, Array]) -> MemoryUse:
    """In a session of its own, whose pool no other shape has grown."""
    with open_ours(path, options) as session:
        session.run(None, feeds)
        memory, replay = session.program.memory, session.program.latest
        assert replay is not None
        held = memory.weight_bytes, memory.pool_bytes, memory.staging_bytes
        return MemoryUse(sum(held), *held, replay.plan.assignment.live_bytes)


def measure_new_lengths(
    session: InferenceSession, feeds_at: Callable[[int], dict[str, Array]], seen: int, longest: int
) -> NewLengths | None:
    """On a fresh session, after one call at `seen`. None if the model has no other length."""

    def shapes_at(length: int) -> list[tuple[int, ...]]:
        return [array.shape for array in feeds_at(length).values()]

    unseen = [length for length in range(2, longest + 1) if length != seen]
    if not unseen or shapes_at(unseen[0]) == shapes_at(seen):
        return None
    session.run(None, feeds_at(seen))
    lengths: list[int] = np.random.default_rng(0).permutation(unseen)[:_NEW_LENGTHS].tolist()
    device, program = session.device, session.program
    plans, shaders = program.plans_made, device.compiled

    def twice(feeds: dict[str, Array]) -> list[float]:
        costs = [host_cost(device, lambda: session.run(None, feeds)) for _ in range(2)]
        return [cost.host_seconds * 1e3 for cost in costs]

    pairs = [twice(feeds_at(length)) for length in lengths]
    return NewLengths(
        lengths,
        statistics.median(second for _, second in pairs),
        [first - second for first, second in pairs],
        program.plans_made - plans,
        device.compiled - shaders,
    )


def measure_run_model(
    session: InferenceSession, path: Path, feeds: dict[str, Array], rounds: int
) -> float:
    """The milliseconds of host time that a repeated `run_model` takes beyond `session.run`."""
    options = asdict(session.options)
    calls: list[Callable[[], object]] = [
        lambda: run_model(path, feeds, **options),
        lambda: session.run(None, feeds),
    ]
    for call in calls:
        call()

    def turn(call: Callable[[], object]) -> Callable[[], list[float]]:
        return lambda: [host_cost(session.device, call).host_seconds]

    timings = interleave({call: turn(call) for call in calls}, rounds * _PAIRS_A_ROUND)
    return timings[calls[0]].median_ms - timings[calls[1]].median_ms
