"""x * cos + concat(-back, front) * sin, where front and back are cut from x.

Exporters compute the cut from the shape of x, so it is the lowering that checks for halves.
"""

import onnx_ir as ir

from wgpu_ep.graph.rewrites.fused import fuse
from wgpu_ep.graph.rewrites.matching import (
    attribute,
    made_by,
    nodes_of,
    operand,
    other_operand,
    sole_reader,
)


def rewrite(graph: ir.Graph) -> None:
    for concat in nodes_of(graph, "Concat"):
        negation = made_by(operand(concat, 0), "Neg")
        if negation is None or len(concat.inputs) != 2:
            continue
        front, back = operand(concat, 1), operand(negation, 0)
        cuts = [made_by(part, "Slice", "Split") for part in (front, back)]
        x, again = (operand(cut, 0) if cut else None for cut in cuts)
        turned = sole_reader(concat.outputs[0], "Mul")
        if x is None or again is not x or turned is None:
            continue
        add = sole_reader(turned.outputs[0], "Add")
        kept = made_by(other_operand(add, turned.outputs[0]), "Mul")
        cos, sin = other_operand(kept, x), other_operand(turned, concat.outputs[0])
        axis = attribute(concat, "axis")
        if add and kept and cos and sin and axis is not None:
            nodes = [negation, concat, turned, kept]
            fuse("FusedRotary", add, nodes, [x, front, back, cos, sin], axis=axis)
