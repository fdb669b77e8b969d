"""Model-local functions."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from wgpu_ep.errors import ModelError


def inline_functions(model: ir.Model) -> None:
    """Replace each call by the function's nodes, inside subgraphs and other functions too."""
    if not model.functions:
        return
    try:
        InlinePass()(model)
    except (ValueError, RuntimeError) as error:
        reason = error.__cause__ or error
        raise ModelError(f"its functions cannot be inlined: {reason}") from error
