"""Builds small models, and runs them here and on onnxruntime."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import wgpu_ep
from wgpu_ep import registry
from wgpu_ep.options import PROVIDER

DEVICES = {
    "wgpu": {"runtime": "wgpu", "kernel": "dp4a"},
    # What a hardware GPU runs, under WebGPU's default limits and with no optional feature.
    "core": {"runtime": "wgpu", "kernel": "dp4a", "tiles": "hardware", "limits": "default"},
    "dawn": {"runtime": "dawn", "kernel": "dp4a"},
    "matrix": {"kernel": "matrix", "tiles": "hardware"},
    "matrix-float": {"kernel": "matrix-float", "tiles": "hardware"},
}


def node(op_type, inputs, outputs=("y",), **attributes):
    contributed = (registry.MICROSOFT, op_type) in registry.OPERATORS
    standard = ("", op_type) in registry.OPERATORS
    attributes.setdefault("domain", registry.MICROSOFT if contributed and not standard else "")
    return helper.make_node(op_type, inputs, outputs, **attributes)


def make_model(nodes, feeds, constants=None, outputs=None, opset=17):
    """Every axis of every input is free. The outputs default to the last node's."""
    nodes = nodes if isinstance(nodes, list) else [nodes]
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim
        )
        for name, array in feeds.items()
    ]
    results = [onnx.ValueInfoProto(name=name) for name in outputs or nodes[-1].output if name]
    weights = [numpy_helper.from_array(np.asarray(v), k) for k, v in (constants or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, results, weights)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(registry.MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def open_session(model, options=None):
    """A session with CPU fallback off. Only outside CI may a missing kernel skip the test."""
    try:
        return wgpu_ep.InferenceSession(model, providers=[(PROVIDER, options or {})])
    except wgpu_ep.DeviceError as error:
        absent = any(word in str(error) for word in ("unavailable", "is missing", "cannot use"))
        if os.environ.get("CI") or not absent:
            raise
        pytest.skip(str(error))


def kernels(session):
    """The kernel of each dispatch of the latest run."""
    return [dispatch.step.kernel for dispatch in session.program.latest.plan.dispatches]


def assert_projects_on(session, options):
    family = "dp4a" if options["kernel"] == "dp4a" else "matrix"
    used = [name for name in kernels(session) if name.startswith(("dp4a", "matrix"))]
    assert used and all(name.startswith(family) for name in used), used
    assert session.device.kernel == options["kernel"]


def reference(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, feeds)


def relative_error(actual, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_matches(actual, expected, bound=1e-5):
    """Integers are equal. Floats are within `bound` relative L2, with NaN and Inf in place."""
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        finite = np.isfinite(theirs) if theirs.dtype.kind == "f" else np.zeros(theirs.shape, bool)
        np.testing.assert_array_equal(ours[~finite], theirs[~finite])
        assert relative_error(ours[finite], theirs[finite]) <= bound


def check(nodes, feeds, constants=None, options=None, *, outputs=None, opset=17, bound=1e-5):
    """Hold a small graph against onnxruntime, and give the session for further assertions."""
    model = make_model(nodes, feeds, constants, outputs, opset)
    session = open_session(model, options)
    assert_matches(session.run(None, feeds), reference(model, feeds), bound)
    return session
