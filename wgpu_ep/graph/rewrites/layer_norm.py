"""The RMS norm of x - mean(x), with both means over the same axes."""

import onnx_ir as ir

from wgpu_ep.graph.rewrites.fused import fuse
from wgpu_ep.graph.rewrites.matching import made_by, operand
from wgpu_ep.graph.rewrites.rms_norm import kept_axes, scalings


def rewrite(graph: ir.Graph) -> None:
    for centered, axes, epsilon, nodes, last in scalings(graph):
        if (difference := made_by(centered, "Sub")) is None:
            continue
        x, mean = operand(difference, 0), made_by(operand(difference, 1), "ReduceMean")
        if mean is not None and operand(mean, 0) is x and kept_axes(mean) == axes:
            pattern = [mean, difference, *nodes]
            fuse("FusedNorm", last, pattern, [x], axes=axes, epsilon=epsilon, centered=1)
