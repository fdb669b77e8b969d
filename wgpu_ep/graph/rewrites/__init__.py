"""Graph rewrites, one a file. A value that keeps its name keeps its meaning."""

from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from wgpu_ep.graph.rewrites import (
    attention,
    gelu,
    layer_norm,
    log_softmax,
    projections,
    qdq,
    rms_norm,
    rotary,
    shared_nodes,
)
from wgpu_ep.graph.rewrites.fused import subgraphs
from wgpu_ep.graph.rewrites.matching import nodes_of

# Sharing comes before the patterns that it uncovers, and a layer norm contains an RMS norm.
_REWRITES = (
    shared_nodes.rewrite,
    layer_norm.rewrite,
    rms_norm.rewrite,
    gelu.rewrite,
    log_softmax.rewrite,
    rotary.rewrite,
    projections.rewrite,
    attention.rewrite,
    qdq.rewrite,  # last, so that attention keeps its products
)


def rewrite(model: ir.Model) -> None:
    # A node that nothing reads would still count as a reader of its inputs.
    RemoveUnusedNodesPass()(model)
    _rewrite_graph(model.graph, model.opset_imports)
    RemoveUnusedNodesPass()(model)


def _rewrite_graph(graph: ir.Graph, opsets: Mapping[str, int]) -> None:
    graph.opset_imports.update(opsets)
    for node in nodes_of(graph, "If"):
        for branch in subgraphs(node):
            _rewrite_graph(branch, opsets)
    for each in _REWRITES:
        each(graph)
