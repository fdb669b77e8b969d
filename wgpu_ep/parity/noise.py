"""Measures how far rounding alone moves onnxruntime's results.

A probe moves small weights and float inputs by -1, 0 or +1 ulp. That seldom flips a quantizer's
rounding, and the noise is all or nothing, so a probe also shakes what each quantizer is given by as
much as a correct node may be off. Any flip that the GPU's rounding can cause is then in its reach.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import helper

from wgpu_ep.dtypes import FLOAT32, Array
from wgpu_ep.parity.distance import Distance, measure
from wgpu_ep.parity.flat_graph import Node, edges
from wgpu_ep.parity.reference import Reference

_SHAKE = 1e-5
_QUANTIZERS = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QuantizeLinear")
# Smaller weights are exponents, bounds and the like. Larger ones would take long to move.
_WEIGHT_SIZES = range(8, 1 << 16)


def probes(
    reference: Reference, nodes: Sequence[Node], outputs: Sequence[str]
) -> Iterator[list[Distance]]:
    """For one probe after another, the distance of each output from its undisturbed value."""
    inputs, weights = edges(nodes), reference.graph.weights
    arrays = {name: reference.values[name] for name in inputs}
    movable = {
        name: array
        for name, array in arrays.items()
        if array.dtype.kind == "f" and (name not in weights or array.size in _WEIGHT_SIZES)
    }
    shaken = {
        name
        for name in (node.reads[0] for node in nodes if node.proto.op_type in _QUANTIZERS)
        if name not in arrays and reference.values[name].dtype == FLOAT32
    }
    protos: list[onnx.NodeProto] = []
    for proto in reference.protos(nodes):
        shake = proto.op_type in _QUANTIZERS and proto.input[0] in shaken
        protos += _with_shaken_input(proto, seed=len(protos)) if shake else [proto]
    run = reference.runner(protos, inputs, outputs)
    random = np.random.default_rng(0)
    while True:
        results = run({name: _nudged(array, random) for name, array in movable.items()})
        yield [measure(r, reference.values[name]) for name, r in zip(outputs, results, strict=True)]


def _nudged(array: Array, random: np.random.Generator) -> Array:
    """Whole numbers stay, since masks and positions are exact."""
    steps = random.integers(-1, 2, array.shape, np.int8)
    with np.errstate(over="ignore", invalid="ignore"):
        moved = array + np.spacing(array) * steps
    return np.where(array == np.rint(array), array, moved)


def _with_shaken_input(node: onnx.NodeProto, seed: int) -> list[onnx.NodeProto]:
    quantizer = onnx.NodeProto()
    quantizer.CopyFrom(node)
    factor, quantizer.input[0] = f"{node.output[0]} shake", f"{node.output[0]} shaken"
    # The generator carries on from one run to the next, so each probe differs.
    spread = {"low": 1 - _SHAKE, "high": 1 + _SHAKE, "seed": float(seed + 1)}
    return [
        helper.make_node("RandomUniformLike", [node.input[0]], [factor], **spread),  # type: ignore[arg-type]
        helper.make_node("Mul", [node.input[0], factor], [quantizer.input[0]]),
        quantizer,
    ]
