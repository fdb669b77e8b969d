"""Model-local functions."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass


def inline_functions(model: ir.Model) -> None:
    """Replace each call by the function's nodes, inside subgraphs and other functions too."""
    if model.functions:
        InlinePass()(model)
