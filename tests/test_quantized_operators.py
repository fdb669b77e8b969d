"""QuantizeLinear, DequantizeLinear, and the operators that rescale an integer matmul.

Signed weights stay within [-64, 64], where onnxruntime is exact on every CPU.
"""

import numpy as np
import onnx
import pytest
from support import DEVICES, assert_projects_on, check, kernels, make_model, node, open_session

import wgpu_ep

on_both_tilings = pytest.mark.parametrize("name", ["wgpu", "core"])


def integers(dtype, *shape):
    least, most = (-64, 64) if dtype == np.int8 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(np.random.default_rng(shape).integers(least, most, shape, dtype, True))


def scales(*shape):
    return np.asarray(np.random.default_rng(shape).uniform(0.01, 0.03, shape), np.float32)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check_on_integers(name, op_type, inputs, fed=("a",), bound=1e-6, **attributes):
    """`inputs` lists the operator's inputs in order, with None for one that is left out."""
    names = [key if value is not None else "" for key, value in inputs.items()]
    feeds = {key: inputs[key] for key in fed}
    constants = {key: inputs[key] for key in names if key and key not in fed}
    product = node(op_type, names, **attributes)
    session = check(product, feeds, constants, DEVICES[name], bound=bound)
    assert_projects_on(session, DEVICES[name])
    return session


@pytest.mark.parametrize("name", ["wgpu", "core", "dawn"])
def test_quantize_is_exact_beside_ties(name):
    scale = scales(40)
    ties = (np.arange(-140, 140, dtype=np.float32)[:, None] + 0.5) * scale
    x = np.concatenate([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    x[0, :4] = np.inf, -np.inf, 1e30, -1e30
    constants = {"s": scale, "z": integers(np.int8, 40)}
    check(node("QuantizeLinear", ["x", "s", "z"]), {"x": x}, constants, DEVICES[name])


@pytest.mark.parametrize(
    ("dtype", "shape", "attributes"),
    [
        (np.uint8, (), {}),
        (np.int16, (3,), {"axis": 0}),
        (np.uint16, (5,), {"axis": -1}),
        (np.int8, (3, 3, 5), {"axis": 1, "block_size": 4}),
        (np.uint8, (3, 10, 3), {"axis": 2, "block_size": 2}),
    ],
)
def test_round_trip_by_tensor_axis_and_block(dtype, shape, attributes):
    nodes = [
        node("QuantizeLinear", ["x", "s", "z"], ["q"], **attributes),
        node("DequantizeLinear", ["q", "s", "z"], **attributes),
    ]
    feeds, constants = {"x": floats(3, 10, 5)}, {"s": scales(*shape), "z": integers(dtype, *shape)}
    check(nodes, feeds, constants, DEVICES["core"], outputs=["q", "y"], opset=21, bound=0)


def test_quantize_without_a_zero_point_takes_its_type_from_the_attribute():
    quantize = node("QuantizeLinear", ["x", "s"], output_dtype=onnx.TensorProto.INT8)
    check(quantize, {"x": floats(7) * 3}, {"s": scales()}, opset=21)


@on_both_tilings
def test_blocked_four_bit_weights_are_dequantized_inside_the_matmul(name):
    int4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    constants = {"w": (integers(np.int8, 32, 6) // 9).astype(int4), "s": scales(2, 6)}
    nodes = [
        node("DequantizeLinear", ["w", "s"], ["b"], axis=0, block_size=16),
        node("MatMul", ["a", "b"]),
    ]
    session = check(nodes, {"a": floats(3, 32)}, constants, DEVICES[name], opset=21)
    assert [kernel.split("-")[0] for kernel in kernels(session)] == ["float"]


def test_a_scale_of_the_wrong_shape_is_named():
    feeds = {"x": floats(3, 10)}
    quantize = node("QuantizeLinear", ["x", "s"], block_size=4)
    model = make_model(quantize, feeds, {"s": scales(3, 2)}, opset=21)
    with pytest.raises(wgpu_ep.InputError, match=r"y_scale has shape \[3, 2\], but must be \[3, 3"):
        open_session(model).run(None, feeds)


@pytest.mark.parametrize(
    ("name", "a_scale", "b_scale"),
    [
        ("wgpu", (), (9,)),
        ("core", (), (9,)),
        ("dawn", (1,), ()),
        ("wgpu", (9,), ()),
        ("wgpu", (9,), (9,)),
        ("wgpu", (3, 1), ()),
    ],
)
def test_matmul_integer_to_float(name, a_scale, b_scale):
    inputs = {
        "a": integers(np.uint8, 2, 3, 70),
        "b": integers(np.int8, 70, 9),
        "a_scale": scales(*a_scale),
        "b_scale": scales(*b_scale),
        "a_zero": np.uint8(120),
        "b_zero": integers(np.int8, *b_scale),
        "bias": floats(9),
    }
    check_on_integers(name, "MatMulIntegerToFloat", inputs)


@on_both_tilings
@pytest.mark.parametrize("batch", [(), (2,)])
def test_dynamic_quantize_matmul(name, batch):
    columns = (*batch, 1, 9) if batch else (9,)
    inputs = {
        "a": floats(2, 3, 64),
        "b": integers(np.uint8, *batch, 64, 9),
        "b_scale": scales(*columns),
        "b_zero": integers(np.uint8, *columns),
        "bias": None if batch else floats(9),
    }
    session = check_on_integers(name, "DynamicQuantizeMatMul", inputs)
    assert kernels(session)[-1].startswith("dp4a")


def quantized_operands(dtype, left, right, columns):
    return {
        "a": integers(dtype, *left),
        "a_scale": scales(),
        "a_zero": integers(dtype),
        "b": integers(np.int8, *right),
        "b_scale": scales(*columns),
        "b_zero": integers(np.int8, *columns) // 8,
    }


@pytest.mark.parametrize(
    ("name", "dtype", "columns"), [("wgpu", np.uint8, (33,)), ("core", np.int8, ())]
)
def test_qlinear_matmul_is_exact(name, dtype, columns):
    output = {"y_scale": np.float32(0.21), "y_zero": dtype(9)}
    inputs = quantized_operands(dtype, (2, 20, 70), (70, 33), columns) | output
    check_on_integers(name, "QLinearMatMul", inputs)


def test_qlinear_matmul_takes_scales_that_the_gpu_computed():
    constants = quantized_operands(np.uint8, (1,), (64, 33), (33,))
    constants = {key: value for key, value in constants.items() if key.startswith("b")}
    nodes = [
        node("DynamicQuantizeLinear", ["x"], ["a", "scale", "zero"]),
        node("QLinearMatMul", ["a", "scale", "zero", *constants, "y_scale", "zero"]),
    ]
    check(nodes, {"x": floats(20, 64)}, constants | {"y_scale": np.float32(0.21)}, DEVICES["wgpu"])


@on_both_tilings
@pytest.mark.parametrize("output", [{}, {"y_scale": np.float32(0.21), "y_zero": np.uint8(99)}])
def test_qgemm(name, output):
    bias = {"c": integers(np.int16, 9).astype(np.int32)}
    inputs = quantized_operands(np.uint8, (70, 3), (9, 70), (9,)) | bias | output
    check_on_integers(name, "QGemm", inputs, alpha=0.7, transA=1, transB=1)


# Input, filters, attributes.
CONVOLUTIONS = {
    "patches": ((2, 3, 8, 12), (20, 3, 4, 4), {"strides": [4, 4]}),
    "grouped": (
        (2, 4, 7, 6),
        (6, 2, 3, 2),
        {"group": 2, "pads": [2, 0, 1, 1], "dilations": [2, 1]},
    ),
    "depthwise": ((1, 3, 10), (3, 1, 3), {"group": 3, "auto_pad": "SAME_LOWER", "strides": [2]}),
    "volume": ((1, 2, 4, 3, 5), (2, 2, 2, 1, 4), {"auto_pad": "SAME_UPPER"}),
}
each_convolution = pytest.mark.parametrize(
    ("name", "case"),
    [
        *(("core", case) for case in CONVOLUTIONS),
        ("wgpu", "patches"),
        ("wgpu", "grouped"),
        ("dawn", "depthwise"),
    ],
)


@each_convolution
def test_conv_is_one_pass(name, case):
    x, w, attributes = CONVOLUTIONS[case]
    conv = node("Conv", ["x", "w", "b"], **attributes)
    session = check(conv, {"x": floats(*x)}, {"w": floats(*w), "b": floats(w[0])}, DEVICES[name])
    assert [kernel.split("-")[0] for kernel in kernels(session)] == ["float"]


@each_convolution
def test_conv_integer_pads_with_the_zero_point(name, case):
    x, w, attributes = CONVOLUTIONS[case]
    inputs = {"a": integers(np.uint8, *x), "w": integers(np.uint8, *w)}
    inputs |= {"a_zero": np.uint8(77), "w_zero": np.uint8(131)}
    check_on_integers(name, "ConvInteger", inputs, **attributes)


@on_both_tilings
def test_qlinear_conv_with_a_scale_for_each_filter(name):
    x, w, attributes = CONVOLUTIONS["grouped"]
    inputs = quantized_operands(np.uint8, x, w, w[:1]) | {"b_zero": np.full(w[:1], 3, np.int8)}
    inputs |= {"y_scale": np.float32(0.11), "y_zero": np.uint8(99)}
    inputs["bias"] = integers(np.int16, w[0]).astype(np.int32) // 8
    check_on_integers(name, "QLinearConv", inputs, **attributes)


@pytest.mark.parametrize(
    ("x", "message"), [((1, 2, 8, 8), "do not fit X"), ((1, 3, 3, 8), "window of .* exceeds")]
)
def test_an_image_that_does_not_fit_the_filters_is_named(x, message):
    feeds = {"x": floats(*x)}
    model = make_model(node("Conv", ["x", "w"]), feeds, {"w": floats(2, 3, 4, 4)})
    with pytest.raises(wgpu_ep.InputError, match=message):
        open_session(model).run(None, feeds)
