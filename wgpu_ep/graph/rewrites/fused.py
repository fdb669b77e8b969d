"""Replaces a pattern by one internal node, which carries the pattern as its `plain` attribute.

Rewrites see no shapes. The node's lowering does, and lowers `plain` if they do not suit it, so
a rewrite never has to guess.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

from wgpu_ep.graph.rewrites.matching import is_enclosed

INTERNAL = "wgpu_ep"


def fuse(
    op_type: str,
    last: ir.Node,
    others: Iterable[ir.Node],
    operands: Sequence[ir.Value | None],
    **attributes: Any,
) -> bool:
    """Put one node in the place of `last`, unless a value inside the pattern is needed elsewhere.

    Its inputs are `operands`, then whatever else the pattern reads.
    """
    inside = {*others, last}
    if not is_enclosed(inside, last) or any(len(node.outputs) != 1 for node in inside):
        return False
    if any(value is not None and value.producer() in inside for value in operands):
        return False
    ordered = _in_order(last, inside)
    read = [value for node in ordered for value in node.inputs if value is not None]
    outer = [value for value in read if value.producer() not in inside and value not in operands]
    inputs = [*operands, *dict.fromkeys(outer)]
    prefix = f"{last.outputs[0].name}/{INTERNAL}"
    parameters = [ir.Value(name=f"{prefix}/{position}") for position in range(len(inputs))]
    copies = _copied(ordered, dict(zip(inputs, parameters, strict=True)))
    for position, copy in enumerate(copies, len(inputs)):
        copy.outputs[0].name = f"{prefix}/{position}"
    plain = ir.Graph(parameters, copies[-1].outputs, nodes=copies, name=prefix)
    node = ir.node(op_type, inputs, {**attributes, "plain": plain}, domain=INTERNAL, name=last.name)
    replace(last, [node], node.outputs)
    for each in reversed(ordered[:-1]):
        if each.graph is not None and not each.outputs[0].uses():
            each.graph.remove(each, safe=True)
    return True


def unfuse(node: ir.Node) -> list[ir.Node]:
    """Put back the standard nodes that a node stands for, so that onnxruntime can run it.

    Returns the nodes now in its place. A node that is not internal stays, but its subgraphs are
    restored.
    """
    if node.domain != INTERNAL:
        for graph in subgraphs(node):
            for inner in list(graph):
                unfuse(inner)
        return [node]
    (plain,) = subgraphs(node)
    copies = _copied(plain, dict(zip(plain.inputs, node.inputs, strict=True)))
    for original, copy in zip(plain, copies, strict=True):
        # Some of the pattern's nodes may have stayed, for the sake of their shapes.
        copy.name = copy.outputs[0].name = original.outputs[0].name
    copies[-1].name = node.name
    replace(node, copies, copies[-1].outputs)
    return copies


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [each.value for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def replace(old: ir.Node, nodes: Sequence[ir.Node], results: Sequence[ir.Value]) -> None:
    """Put `nodes` in the place of `old`. The results take over the names of its outputs."""
    assert old.graph is not None
    old.graph.insert_before(old, nodes)
    for before, after in zip(old.outputs, results, strict=True):
        after.name, after.type, after.shape = before.name, before.type, before.shape
        before.replace_all_uses_with(after, replace_graph_outputs=True)
    old.graph.remove(old, safe=True)


def _in_order(node: ir.Node, inside: set[ir.Node]) -> list[ir.Node]:
    earlier = [each for each in node.predecessors() if each in inside]
    return [*dict.fromkeys(found for each in earlier for found in _in_order(each, inside)), node]


def _copied(nodes: Iterable[ir.Node], renamed: dict[Any, Any]) -> list[ir.Node]:
    copies = []
    for node in nodes:
        inputs = [None if value is None else renamed[value] for value in node.inputs]
        copy = ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), name=node.name)
        renamed[node.outputs[0]] = copy.outputs[0]
        copies.append(copy)
    return copies
