"""`bench generate`: prefill and decode with the cache left where each runtime computes it."""

import functools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wgpu_ep.bench import peers
from wgpu_ep.bench.check import Check, Reference
from wgpu_ep.bench.contenders import Contender, Lineup, enter, excused
from wgpu_ep.bench.overheads import host_cost
from wgpu_ep.bench.report import Entry, Machine
from wgpu_ep.bench.timing import Timing, interleave, timed
from wgpu_ep.dtypes import Array
from wgpu_ep.errors import ModelError
from wgpu_ep.generation import Decoder
from wgpu_ep.models.store import Progress, silent
from wgpu_ep.parity.inputs import make_inputs
from wgpu_ep.profiling import Profile
from wgpu_ep.session import InferenceSession


@dataclass
class GenerateRow:
    contender: str
    check: Check | None = None
    prefill: Timing | None = None
    decode: Timing | None = None  # of one step
    prefill_ratio: float | None = None  # its median over ours
    decode_ratio: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class StepCosts:
    """Our decode steps, once their shaders are compiled. The lists have an item for each."""

    host_ms: float  # the median
    uploaded: list[int]
    downloaded: list[int]
    plans_made: int


@dataclass(frozen=True)
class GenerateReport:
    model: str
    machine: Machine
    contenders: list[Entry]
    batch: int
    prompt: int
    steps: int
    rows: list[GenerateRow]
    step_costs: StepCosts

    @property
    def is_right(self) -> bool:
        return self.rows[0].decode is not None


class _Generation:
    """Every contender is fed the same tokens, so that none drifts to other work."""

    def __init__(self, decoder: Decoder, pieces: Sequence[Array]) -> None:
        self.decoder, self.pieces = decoder, pieces
        self.prefills: list[float] = []

    def logits(self) -> list[Array]:
        """Of the last position of each step."""
        self.decoder.reset()
        return [self.decoder.step(piece)[:, -1].copy() for piece in self.pieces]

    def turn(self) -> list[float]:
        self.decoder.reset()
        prefill, *steps = [timed(functools.partial(self.decoder.step, p))[1] for p in self.pieces]
        self.prefills.append(prefill)
        return steps


def bench_generate(
    lineup: Lineup,
    batch: int,
    prompt: int,
    steps: int,
    rounds: int,
    *,
    profiles: dict[str, Profile] | None = None,
    progress: Progress = silent,
) -> GenerateReport:
    """`profiles`, if given, gains a profile of our prefill and of our last step."""
    machine = Machine.open(lineup.options)
    entered = enter(lineup, progress)
    contenders = [each for each in entered if each.session]
    ours = _decoder(contenders[0])
    references = {path: Reference(path) for path in {each.path for each in contenders}}
    dims = {"batch": batch, "sequence": prompt + steps}
    tokens = make_inputs(references[contenders[0].path].model, dims, 0)["input_ids"]
    pieces = np.split(tokens, range(prompt, prompt + steps), axis=1)
    expected = functools.cache(
        lambda path: references[path].attempt(
            lambda session: _Generation(Decoder(session, "cpu"), pieces).logits()
        )
    )

    rows = [GenerateRow(each.name) for each in contenders]
    generations = {}
    for position, (contender, row) in enumerate(zip(contenders, rows, strict=True)):
        progress(f"Checking {contender.name}")
        with excused(position > 0) as failures:
            generation = _Generation(_decoder(contender), pieces)
            path, logits = contender.path, generation.logits()
            row.check = references[path].check(logits, expected(path), contender.is_ours)
            if row.check.passed:
                generations[position] = generation
        row.failure = next(iter(failures), None)

    progress(f"Timing a prompt of {prompt} and {steps} steps")
    turns = {position: generation.turn for position, generation in generations.items()}
    for position, decode in interleave(turns, rounds).items():
        row = rows[position]
        row.prefill, row.decode = Timing.of(generations[position].prefills), decode
        if rows[0].prefill and rows[0].decode:
            row.prefill_ratio = row.prefill.median_ms / rows[0].prefill.median_ms
            row.decode_ratio = decode.median_ms / rows[0].decode.median_ms
    costs = _step_costs(contenders[0].session, ours, pieces)
    if profiles is not None:
        with contenders[0].session.profiled() as each_step:
            _Generation(ours, pieces).logits()
        profiles |= {"the prefill": each_step[0], "the last step": each_step[-1]}
    entries = list(map(Entry.of, entered))
    return GenerateReport(lineup.model, machine, entries, batch, prompt, steps, rows, costs)


def _decoder(contender: Contender) -> Decoder:
    on_gpu = contender.is_ours or (
        contender.runtime == peers.WEBGPU and peers.attends_on_gpu(contender.session)
    )
    try:
        return Decoder(contender.session, "webgpu" if on_gpu else "cpu")
    except ModelError as error:
        raise ModelError(f"{contender.path}: {error}") from None


def _step_costs(session: InferenceSession, decoder: Decoder, pieces: Sequence[Array]) -> StepCosts:
    decoder.reset()
    decoder.step(pieces[0])
    plans = session.program.plans_made
    costs = [host_cost(session.device, functools.partial(decoder.step, p)) for p in pieces[1:]]
    return StepCosts(
        statistics.median(cost.host_seconds for cost in costs) * 1e3,
        [cost.uploaded for cost in costs],
        [cost.downloaded for cost in costs],
        session.program.plans_made - plans,
    )
