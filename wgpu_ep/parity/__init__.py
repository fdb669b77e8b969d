"""Parity with onnxruntime, node by node."""
