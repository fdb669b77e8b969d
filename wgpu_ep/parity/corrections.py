"""Changes to what onnxruntime runs, where it would not be a correct reference."""

import functools
from collections.abc import Mapping

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from wgpu_ep.dtypes import INT8, UINT8, Array
from wgpu_ep.options import CPU_PROVIDER
from wgpu_ep.parity.flat_graph import declare

SATURATION_NOTE = (
    "onnxruntime's uint8 x int8 product saturates on this CPU, "
    "so it was given the same weights as uint8."
)
ACCURACY_NOTE = "onnxruntime ran MatMulNBits in float32, as the GPU does, not at accuracy level 4."

# The positions of the weight and of its zero point. The activation is always input 0.
_PRODUCTS = {
    "ConvInteger": (1, 3),
    "DynamicQuantizeMatMul": (1, 3),
    "MatMulInteger": (1, 3),
    "MatMulIntegerToFloat": (1, 5),
    "QAttention": (1, 7),
    "QGemm": (3, 5),
    "QLinearConv": (3, 5),
    "QLinearMatMul": (3, 5),
}


@functools.cache
def reference_saturates() -> bool:
    """Without VNNI, onnxruntime clamps pairs of uint8 x int8 terms to 16 bits."""
    feeds = {"a": np.full((1, 16), 255, UINT8), "b": np.full((16, 1), 127, INT8)}
    node = helper.make_node("MatMulInteger", ["a", "b"], ["y"])
    inputs = [declare(name, array) for name, array in feeds.items()]
    graph = helper.make_graph([node], "probe", inputs, [onnx.ValueInfoProto(name="y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    (product,) = open_reference(model).run(None, feeds)
    return bool(product.item() != 16 * 255 * 127)


def open_reference(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """A session that runs each node as it is written, and holds no memory between runs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU_PROVIDER])


def drop_accuracy_level(node: onnx.NodeProto) -> bool:
    """Level 4 lets onnxruntime round the activations of MatMulNBits to int8."""
    for attribute in node.attribute:
        if (node.op_type, attribute.name, attribute.i) == ("MatMulNBits", "accuracy_level", 4):
            attribute.i = 0
            return True
    return False


def can_saturate(node: onnx.NodeProto, values: Mapping[str, Array]) -> bool:
    if node.op_type not in _PRODUCTS:
        return False
    activation, weight = (values[node.input[at]] for at in (0, _PRODUCTS[node.op_type][0]))
    return activation.dtype != INT8 and weight.dtype == INT8


def with_unsigned_weight(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The same product, with 128 added to the weight and to its zero point."""
    product = onnx.NodeProto()
    product.CopyFrom(node)
    positions = _PRODUCTS[node.op_type]
    product.input.extend([""] * (positions[1] + 1 - len(node.input)))
    offset = f"{node.output[0]} offset"
    nodes = [helper.make_node("Constant", [], [offset], value=_scalar(128))]
    for position in positions:
        name, shifted = f"{node.output[0]} unsigned {position}", offset
        if signed := product.input[position]:
            wide, shifted = f"{name} wide", f"{name} shifted"
            nodes.append(helper.make_node("Cast", [signed], [wide], to=TensorProto.INT32))
            nodes.append(helper.make_node("Add", [wide, offset], [shifted]))
        nodes.append(helper.make_node("Cast", [shifted], [name], to=TensorProto.UINT8))
        product.input[position] = name
    return [*nodes, product]


def _scalar(value: int) -> TensorProto:
    return numpy_helper.from_array(np.array(value, np.int32))
