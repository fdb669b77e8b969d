"""Static QDQ graphs run on the integer kernels, and keep their meaning."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from support import DEVICES, check, kernels, make_model, node, open_session, reference


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def products(session):
    families = (kernel.replace("-", " ").split()[0] for kernel in kernels(session))
    return [family for family in families if family in ("dp4a", "float")]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.batches = iter([feeds])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize(
    ("name", "activations", "per_channel"),
    [("wgpu", "QInt8", True), ("core", "QUInt8", False), ("dawn", "QUInt8", True)],
)
def test_a_model_from_quantize_static(tmp_path, name, activations, per_channel):
    nodes = [
        node("Conv", ["x", "filters", "shift"], ["c"], pads=[1, 1, 1, 1], strides=[2, 2]),
        node("Relu", ["c"], ["r"]),
        node("Reshape", ["r", "rows"], ["flat"]),
        node("MatMul", ["flat", "up"], ["h"]),
        node("Gemm", ["h", "down", "bias"], transB=1),
    ]
    constants = {"filters": floats(4, 3, 3, 3), "shift": floats(4), "rows": np.array([-1, 64])}
    constants |= {"up": floats(64, 24), "down": floats(40, 24), "bias": floats(40)}
    feeds = {"x": floats(20, 3, 8, 8)}
    model = make_model(nodes, feeds, constants)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [None, 40]))
    onnx.save(model, tmp_path / "float.onnx")
    path = str(tmp_path / "qdq.onnx")
    quantization.quantize_static(
        tmp_path / "float.onnx",
        path,
        Calibration(feeds),
        per_channel=per_channel,
        activation_type=quantization.QuantType[activations],
    )
    session = open_session(path, DEVICES[name])
    (ours,), (theirs,) = session.run(None, feeds), reference(path, feeds)
    assert products(session) == ["dp4a"] * 3
    # Exact integer sums and rounded float ones can fall on either side of a tie, which is rare.
    step = np.ptp(theirs) / 255
    assert np.abs(ours - theirs).max() < 1.5 * step
    assert np.mean(ours != theirs) < 0.02


def check_product(product, a_scale=(), b_scale=(), dtype=np.uint8, depth=8, b=None, **of_a):
    """Square operands, so that a scale on the wrong axis would still broadcast."""
    rng = np.random.default_rng(0)
    feeds = {"qa": rng.integers(0, 256, (8, depth)).astype(dtype)}
    constants = {"qb": rng.integers(0, 256, (depth, 8)).astype(dtype), "c": floats(8)}
    for side, shape in (("a", a_scale), ("b", b_scale)):
        constants[f"s{side}"] = np.asarray(rng.uniform(0.01, 0.03, shape), np.float32)
        constants[f"z{side}"] = np.asarray(rng.integers(0, 9, shape), dtype)
    nodes = [
        node("DequantizeLinear", ["qa", "sa", "za"], ["a"], **of_a),
        node("DequantizeLinear", ["qb", "sb", "zb"], ["b"], **b or {}),
        product,
    ]
    return products(check(nodes, feeds, constants, DEVICES["wgpu"], outputs=["y", "a"], opset=21))


MATMUL = node("MatMul", ["a", "b"])
GEMM = node("Gemm", ["a", "b", "c"], transA=1, transB=1, alpha=0.5, beta=3.0)


@pytest.mark.parametrize(("product", "axis"), [(MATMUL, -1), (GEMM, 0)])
def test_a_scale_for_each_output_moves_out_of_the_sum(product, axis):
    assert check_product(product, b_scale=(8,), b={"axis": axis}) == ["dp4a"]


@pytest.mark.parametrize(
    ("product", "changes"),
    [
        (MATMUL, {"b_scale": (8,), "b": {"axis": 0}}),
        (GEMM, {"b_scale": (8,), "b": {"axis": 1}}),
        (MATMUL, {"a_scale": (8,), "axis": 1}),
        (MATMUL, {"b_scale": (2, 8), "b": {"axis": 0, "block_size": 4}}),
        (MATMUL, {"dtype": np.int16}),
        (MATMUL, {"depth": 33_026}),
    ],
)
def test_near_misses_stay_in_floats(product, changes):
    assert check_product(product, **changes) == ["float"]
