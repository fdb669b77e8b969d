"""Pairs each node with its lowering, and says which nodes have none."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from wgpu_ep import ops, registry
from wgpu_ep.errors import ModelError, UnsupportedError
from wgpu_ep.lowering import Source

ops.register_all()


@dataclass(frozen=True)
class BoundNode:
    node: ir.Node
    source: Source
    operator: registry.Operator | None
    attributes: dict[str, Any]
    refusal: str | None  # why it cannot run on the GPU


@dataclass(frozen=True)
class Subgraph:
    """An attribute that holds a graph, such as a branch of If."""

    graph: ir.Graph
    nodes: list[BoundNode]


def bind_nodes(nodes: Iterable[ir.Node], opsets: Mapping[str, int]) -> list[BoundNode]:
    return [_bind(node, opsets) for node in nodes]


def describe_refusals(nodes: Iterable[BoundNode]) -> str:
    """One line for each reason, or nothing if every node can run."""
    refused: dict[str, list[str]] = {}
    for bound in nodes:
        if bound.refusal:
            refused.setdefault(bound.refusal, []).append(bound.source.name)
    return "".join(
        f"\n  {reason}: node {names[0]!r}" + (f" and {len(names) - 1} more" if names[1:] else "")
        for reason, names in sorted(refused.items())
    )


def require_supported(nodes: Iterable[BoundNode], label: str) -> None:
    if refusals := describe_refusals(nodes):
        raise UnsupportedError(f"{label} has operators that cannot run on the GPU:{refusals}")


def _bind(node: ir.Node, opsets: Mapping[str, int]) -> BoundNode:
    opset = opsets.get(node.domain, 1)
    outputs = tuple(value.name or "" for value in node.outputs)
    source = Source(node.name or "", node.op_type, outputs, opset)
    title = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    operator = registry.find(node.domain, node.op_type, opset)
    if operator is None:
        return BoundNode(node, source, None, {}, title)
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    given = [value is not None for value in node.inputs]
    if missing := ", ".join(operator.missing(given, attributes)):
        raise ModelError(f"{source} lacks its {missing}")
    reasons = list(operator.refusals(given, attributes))
    for name, value in attributes.items():
        if isinstance(value, ir.Graph):
            attributes[name] = inner = Subgraph(value, bind_nodes(value, opsets))
            reasons += [each.refusal for each in inner.nodes if each.refusal]
    refused = ", ".join(dict.fromkeys(reasons))
    return BoundNode(node, source, operator, attributes, refused and f"{title} with {refused}")
