"""A MatMul, Gemm or Conv of two dequantized operands, as an integer product that is then scaled.

The DequantizeLinear nodes stay for their other readers, and cost nothing if there are none. The
QuantizeLinear that usually follows stays too. A blocked operand is left alone, since its scale
changes along the sum; the lowering leaves alone any other scale that does.
"""

import onnx_ir as ir

from wgpu_ep.graph.rewrites.fused import fuse
from wgpu_ep.graph.rewrites.matching import attribute, made_by, nodes_of, operand


def rewrite(graph: ir.Graph) -> None:
    for product in nodes_of(graph, "MatMul", "Gemm", "Conv"):
        left, right = (made_by(operand(product, side), "DequantizeLinear") for side in (0, 1))
        if left is None or right is None or len(product.inputs) > 2 + (product.op_type != "MatMul"):
            continue
        if any(attribute(each, "block_size", 0) for each in (left, right)):
            continue
        quantized = [operand(each, position) for position in range(3) for each in (left, right)]
        operands = [*product.inputs[:2], *quantized, *product.inputs[2:]]
        settings = {"product": product.op_type, "scale_axis": attribute(right, "axis", 1)}
        fuse("FusedQuantizedProduct", product, [], operands, **settings | dict(product.attributes))
