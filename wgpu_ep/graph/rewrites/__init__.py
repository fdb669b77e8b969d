"""Graph rewrites, one a file. A value that keeps its name keeps its meaning."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass


def rewrite(model: ir.Model) -> None:
    RemoveUnusedNodesPass()(model)
