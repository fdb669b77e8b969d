"""Splits a graph between the GPU and the CPU, in as few partitions as possible."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from wgpu_ep.graph.load import operands
from wgpu_ep.options import CPU_PROVIDER, PROVIDER
from wgpu_ep.plan.nodes import BoundNode


@dataclass(frozen=True)
class Partition:
    """Nodes that one provider runs together. A node on the CPU says why in its `refusal`.

    A node that only computes on weights is repeated in every partition that needs it, without a
    refusal, so that its result stays a constant there.
    """

    provider: str
    nodes: tuple[BoundNode, ...]
    inputs: tuple[ir.Value, ...]  # the graph's inputs and earlier partitions' outputs that it reads
    outputs: tuple[ir.Value, ...]


def partition(nodes: Sequence[BoundNode], graph: ir.Graph) -> list[Partition]:
    if not any(bound.refusal for bound in nodes):
        return [Partition(PROVIDER, tuple(nodes), tuple(graph.inputs), tuple(graph.outputs))]
    repeated = constant_nodes(nodes)
    placed = [bound for bound in nodes if bound.node not in repeated]
    stages = min((_stages(placed, cpu_first) for cpu_first in (False, True)), key=len)
    groups = [_with_constants(stage, nodes, repeated) for stage in stages]
    inputs = [_inputs(group) for group in groups]
    wanted = set(graph.outputs).union(*inputs)
    return [
        Partition(
            CPU_PROVIDER if stage[0].refusal else PROVIDER,
            group,
            reads,
            tuple(value for bound in stage for value in bound.node.outputs if value in wanted),
        )
        for stage, group, reads in zip(stages, groups, inputs, strict=True)
    ]


def constant_nodes(nodes: Sequence[BoundNode]) -> set[ir.Node]:
    """The supported nodes that depend on weights alone, and give no output of the graph."""
    found: set[ir.Node] = set()
    for bound in nodes:
        node = bound.node
        if bound.refusal or any(value.is_graph_output() for value in node.outputs):
            continue
        if all(value.is_initializer() or value.producer() in found for value in operands(node)):
            found.add(node)
    return found


def _stages(nodes: Sequence[BoundNode], cpu_first: bool) -> list[list[BoundNode]]:
    """The providers take turns, and each node runs in the earliest turn that it can."""
    turns: dict[ir.Node | None, int] = {}
    stages: dict[int, list[BoundNode]] = {}
    for bound in nodes:
        ready = max((turns.get(value.producer(), 0) for value in operands(bound.node)), default=0)
        turn = turns[bound.node] = ready + (ready + cpu_first + bool(bound.refusal)) % 2
        stages.setdefault(turn, []).append(bound)
    return [stages[turn] for turn in sorted(stages)]


def _with_constants(
    stage: list[BoundNode], nodes: Sequence[BoundNode], repeated: set[ir.Node]
) -> tuple[BoundNode, ...]:
    members: set[ir.Node | None] = {bound.node for bound in stage}
    for bound in reversed(nodes):
        if bound.node in members:
            members |= {value.producer() for value in operands(bound.node)} & repeated
    return tuple(bound for bound in nodes if bound.node in members)


def _inputs(group: Sequence[BoundNode]) -> tuple[ir.Value, ...]:
    members = {bound.node for bound in group}
    read = dict.fromkeys(value for bound in group for value in operands(bound.node))
    return tuple(
        value
        for value in read
        if value.is_graph_input() or not (value.is_initializer() or value.producer() in members)
    )
