"""shifted - log(sum(exp(shifted))), where shifted = x - max(x), over one axis that is kept.

Written out, the sum rounds a probability near 1 to exactly 1, and so its logarithm to 0.
"""

import onnx_ir as ir

from wgpu_ep.graph.rewrites.fused import fuse
from wgpu_ep.graph.rewrites.matching import attribute, integers, made_by, nodes_of, operand


def rewrite(graph: ir.Graph) -> None:
    for last in nodes_of(graph, "Sub"):
        shift, log = made_by(operand(last, 0), "Sub"), made_by(operand(last, 1), "Log")
        if not (shift and log and (total := made_by(operand(log, 0), "ReduceSum"))):
            continue
        x, peak = operand(shift, 0), made_by(operand(shift, 1), "ReduceMax")
        exp = made_by(operand(total, 0), "Exp")
        if not (peak and exp and operand(peak, 0) is x and operand(exp, 0) is shift.outputs[0]):
            continue
        axis = _kept_axis(peak)
        if axis is not None and axis == _kept_axis(total):
            fuse("FusedLogSoftmax", last, [peak, shift, exp, total, log], [x], axis=axis)


def _kept_axis(reduction: ir.Node) -> int | None:
    axes = integers(reduction, "axes", 1)
    return axes[0] if axes and len(axes) == 1 and attribute(reduction, "keepdims", 1) else None
