"""The float forms of a seeded model that onnxruntime's WebGPU provider runs best.

An encoder's are ready as they are. In GPT-2's, that provider would leave com.microsoft.Attention
on the CPU, so it is given GroupQueryAttention, with the keys and the values as separate states.
"""

import importlib
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper

from wgpu_ep import models
from wgpu_ep.models.store import Progress, cached_model, checksum
from wgpu_ep.registry import MICROSOFT

_PARTS = ("key", "value")


def peer_form(name: str, form: str, progress: Progress) -> Path:
    """`form` is float32 or float16."""
    model_type = models.SEEDED[name]["model_type"]
    if model_type == "bert" or (model_type, form) == ("llama", "float32"):
        return models.seeded(name, form, progress=progress)
    source = models.seeded(name, "float32", progress=progress)

    def build() -> onnx.ModelProto:
        model = onnx.load(source)
        if model_type == "gpt2":
            _regroup_attention(model.graph)
        return _halved(model) if form == "float16" else model

    fingerprint = checksum(source) + checksum(Path(__file__))
    return cached_model(f"peer-{name}-{form}", fingerprint, build, progress)


def _halved(model: onnx.ModelProto) -> onnx.ModelProto:
    """The states are float16 too; the logits stay float32."""
    convert = importlib.import_module("onnxruntime.transformers.float16").convert_float_to_float16
    halved: onnx.ModelProto = convert(model, keep_io_types=["logits"], disable_shape_infer=True)
    return halved


def _regroup_attention(graph: onnx.GraphProto) -> None:
    node = helper.make_node
    nodes = [
        node("Constant", [], ["mask.one"], value_ints=[1]),
        node("Constant", [], ["mask.axis"], value_int=1),
        node("ReduceSum", ["attention_mask", "mask.one"], ["mask.lengths"], keepdims=0),
        node("Sub", ["mask.lengths", "mask.one"], ["mask.last"]),
        node("Cast", ["mask.last"], ["seqlens_k"], to=TensorProto.INT32),
        node("Shape", ["attention_mask"], ["mask.shape"]),
        node("Gather", ["mask.shape", "mask.axis"], ["mask.total"]),
        node("Cast", ["mask.total"], ["total_length"], to=TensorProto.INT32),
    ]
    for old in graph.node:
        if old.op_type != "Attention":
            nodes.append(old)
            continue
        (x, weight, bias, _, past), (result, present) = old.input, old.output
        product, qkv = f"{result}.product", f"{result}.qkv"
        heads = helper.get_node_attr_value(old, "num_heads")
        inputs = [qkv, "", "", *_split_state(graph.input, past), "seqlens_k", "total_length"]
        outputs = [result, *_split_state(graph.output, present)]
        nodes += [
            node("MatMul", [x, weight], [product]),
            node("Add", [product, bias], [qkv]),
            node(
                "GroupQueryAttention",
                inputs,
                outputs,
                domain=MICROSOFT,
                num_heads=heads,
                kv_num_heads=heads,
            ),
        ]
    graph.ClearField("node")
    graph.node.extend(nodes)


def _split_state(declared: Any, name: str) -> list[str]:
    """Declare [2, ...] as two states."""
    state = next(value for value in declared if value.name == name)
    shape = [size.dim_param or size.dim_value for size in state.type.tensor_type.shape.dim[1:]]
    names = [f"{name}.{part}" for part in _PARTS]
    declared.remove(state)
    declared.extend(helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n in names)
    return names
