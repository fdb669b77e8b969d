"""Xenova's all-MiniLM-L6-v2 as it is published, and as onnxruntime's tools rework it."""

import functools
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.onnx_model import OnnxModel
from onnxruntime.transformers.optimizer import optimize_model
from sketch import families
from support import open_session

from wgpu_ep.models import pretrained
from wgpu_ep.models.checkpoint import HubCheckpoint
from wgpu_ep.parity.compare import compare

pytestmark = pytest.mark.hub

LAYERS = 6
PUBLISHED = {"float": "onnx/model.onnx", "quantized": "onnx/model_quantized.onnx"}


def fuse(source, target):
    optimize_model(source, "bert", opt_level=0).save_model_to_file(target)


def quantize(source, target):
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(source, target, weight_type=QuantType.QInt8, extra_options=extra)


def save_optimized(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = target
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def to_four_bits(source, target):
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


def to_half(source, target):
    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(target)


# The file that each is made from, the tool, and an operator that shows that the tool worked.
DERIVED = {
    "fused": ("float", fuse, "Attention"),
    "qattention": ("fused", quantize, "QAttention"),
    "saved qattention": ("qattention", save_optimized, "DynamicQuantizeMatMul"),
    "saved quantized": ("quantized", save_optimized, "MatMulIntegerToFloat"),
    "q4": ("float", to_four_bits, "MatMulNBits"),
    "float16": ("fused", to_half, "Cast"),
}


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minilm")

    @functools.cache
    def file(name):
        if name in PUBLISHED:
            return str(HubCheckpoint("Xenova/all-MiniLM-L6-v2", print).find(PUBLISHED[name]))
        source, tool, op_type = DERIVED[name]
        target = str(folder / f"{name}.onnx")
        tool(file(source), target)
        assert op_type in {node.op_type for node in onnx.load(target).graph.node}
        return target

    return file


def padded_batch(length):
    """One row is padded on the right, and one on the left."""
    ids = np.random.default_rng(length).integers(1000, 20000, (2, length))
    mask = np.stack([np.arange(length) < 7, np.arange(length) >= 3]).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def assert_agrees(report):
    assert report.passed, (report.verdict, report.fault_details())
    assert report.nodes and not report.on_cpu


@pytest.mark.parametrize("name", [*PUBLISHED, *DERIVED])
def test_minilm_agrees_with_onnxruntime(minilm, name):
    assert_agrees(compare(minilm(name), padded_batch(10), fallback=False))


@pytest.mark.parametrize("name", [*PUBLISHED, *DERIVED])
def test_minilm_runs_as_the_fused_form_does_on_one_plan(minilm, name):
    with open_session(minilm(name)) as session:
        for length in (10, 11, 13):
            session.run(None, padded_batch(length))
        assert session.program.plans_made == 1
        counts = Counter(families(session))
    assert counts.pop("map", 0) <= 1  # the mask, made once for all layers
    integer = "quantized" in name or "qattention" in name
    assert counts == Counter(
        attend=LAYERS, matmul=4 * LAYERS, normalize=2 * LAYERS + 1, quantize=4 * LAYERS * integer
    )


@pytest.mark.parametrize("name", ["bert-base", "sst2", "distilgpt2", "smollm2"])
def test_checkpoint_agrees_with_onnxruntime(name):
    assert_agrees(compare(pretrained(name), dims={"sequence": 10}, fallback=False))
