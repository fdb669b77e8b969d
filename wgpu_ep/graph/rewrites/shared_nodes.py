"""Computes once what a graph computes twice.

Equal DynamicQuantizeLinear nodes cost a dispatch each and hide that projections share an input.
Some exporters subtract a layer norm's mean twice.
"""

import onnx_ir as ir

from wgpu_ep.graph.rewrites.matching import nodes_of


def rewrite(graph: ir.Graph) -> None:
    first: dict[tuple[object, ...], ir.Node] = {}
    for node in nodes_of(graph, "DynamicQuantizeLinear", "Sub"):
        if node.attributes or not all(value.name for value in node.outputs):
            continue
        kept = first.setdefault((node.op_type, len(node.outputs), *node.inputs), node)
        if kept is not node and not any(value.is_graph_output() for value in node.outputs):
            ir.convenience.replace_all_uses_with(node.outputs, kept.outputs)
            graph.remove(node, safe=True)
