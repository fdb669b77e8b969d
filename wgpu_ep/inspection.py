"""Describes how a session runs its model: placement, fusions, passes and memory."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from wgpu_ep.graph.rewrites.fused import INTERNAL, subgraphs
from wgpu_ep.options import CPU_PROVIDER
from wgpu_ep.plan.nodes import bind_nodes
from wgpu_ep.session import InferenceSession


@dataclass(frozen=True)
class OperatorUse:
    operator: str
    nodes: int
    refusal: str | None  # why the GPU cannot run them


@dataclass(frozen=True)
class Placement:
    provider: str
    nodes: int
    refused: dict[str, str]  # the reason, by node


@dataclass(frozen=True)
class Fusion:
    operators: tuple[str, ...]
    into: str  # an internal operator, or "one pass"
    count: int


@dataclass(frozen=True)
class PassSummary:
    kernel: str
    stage: str
    grid: tuple[int, ...]  # workgroups
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class MemoryUse:
    """In bytes. Nothing is freed between runs, so the peak is the sum of the three."""

    weights: int
    scratch: int
    staging: int
    peak: int
    live: int  # the most of the scratch that holds tensors at one time


@dataclass(frozen=True)
class PlanSummary:
    placement: list[Placement]
    fusions: list[Fusion]
    passes: list[PassSummary]
    memory: MemoryUse


def count_operators(graph: ir.Graph) -> list[OperatorUse]:
    """The operators of a graph as it was written, the refused ones first."""
    nodes = bind_nodes(graph.all_nodes(), graph.opset_imports)
    counts = Counter((_title(bound.node), bound.refusal or None) for bound in nodes)
    uses = [OperatorUse(title, count, refusal) for (title, refusal), count in counts.most_common()]
    return sorted(uses, key=lambda use: use.refusal is None)


def summarize_plan(session: InferenceSession) -> PlanSummary:
    """The plan of the session's latest run."""
    replays = [program.latest for program in session.programs if program.latest]
    dispatched = [
        pair
        for replay in replays
        for pair in zip(replay.plan.dispatches, replay.grids, strict=True)
    ]
    rewritten = Counter(
        (_distinct(inner.op_type for body in subgraphs(node) for inner in body), node.op_type)
        for node in session.loaded.model.graph.all_nodes()
        if node.domain == INTERNAL
    )
    merged = Counter(
        (tuple(source.op_type for source in dispatch.sources), "one pass")
        for dispatch, _ in dispatched
        if len(dispatch.sources) > 1
    )
    memories = [program.memory for program in session.programs]
    held = (
        sum(memory.weight_bytes for memory in memories),
        sum(memory.pool_bytes for memory in memories),
        sum(memory.staging_bytes for memory in memories),
    )
    live = max((replay.plan.assignment.live_bytes for replay in replays), default=0)
    return PlanSummary(
        [
            Placement(
                "CPU" if part.provider == CPU_PROVIDER else "GPU",
                len(part.nodes),
                {bound.source.name: bound.refusal for bound in part.nodes if bound.refusal},
            )
            for part in session.partitions
        ],
        [Fusion(*kind, n) for kind, n in (*rewritten.most_common(), *merged.most_common())],
        [
            PassSummary(
                dispatch.step.kernel,
                dispatch.stage,
                tuple(grid),
                tuple(source.name for source in dispatch.sources),
            )
            for dispatch, grid in dispatched
        ],
        MemoryUse(*held, sum(held), live),
    )


def _title(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))
