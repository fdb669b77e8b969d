"""Parity with onnxruntime, node by node."""

from wgpu_ep.parity.comparison import compare
from wgpu_ep.parity.report import NodeCheck, OutputCheck, Report

__all__ = ["NodeCheck", "OutputCheck", "Report", "compare"]
