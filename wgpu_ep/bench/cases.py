"""The cases of the kernel sweeps: small ONNX models, with a NumPy answer for some of their rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from wgpu_ep.dtypes import Array
from wgpu_ep.errors import InputError
from wgpu_ep.lowering import count_elements
from wgpu_ep.registry import MICROSOFT

WeightType: TypeAlias = Literal["int8", "q8", "q4", "float32"]
Phase: TypeAlias = Literal["encode", "prefill", "verify", "decode"]

OUTPUT = "y"
_BLOCK = 32  # weights for each scale of MatMulNBits
_CHECKED_ROWS = 16
_NEW_TOKENS = {"prefill": 512, "verify": 4, "decode": 1}
_PERIOD = 1_000_003  # a prime, so that no two rows of a long cache are alike


@dataclass(frozen=True)
class Case:
    settings: dict[str, int | str]  # what the row of a table shows
    model: onnx.ModelProto
    feeds: dict[str, Array]
    operations: int  # a multiply-add is two
    least_bytes: int  # each operand read once and the result written once
    # From the output, some of its rows and what they should be.
    sample: Callable[[Array], tuple[Array, Array]]
    # Stages that only get the operands ready, and are not timed.
    preparation: tuple[str, ...]


def matmul_case(rows: int, columns: int, depth: int, weights: WeightType = "int8") -> Case:
    """[rows, depth] by a constant [depth, columns]."""
    if rows * depth < 2:
        raise InputError("the left operand of a matmul needs at least two elements")
    for shape in ((rows, depth), (depth, columns), (rows, columns)):
        count_elements(shape)
    random = np.random.default_rng(0)
    # With both extremes present, DynamicQuantizeLinear has scale 1 and loses nothing.
    x = random.integers(-128, 128, (rows, depth), np.int8).astype(np.float32)
    x.flat[:2] = -128, 127
    half = 8 if weights == "q4" else 128
    matrix = random.integers(-half, half, (depth, columns), np.int8)
    nodes, constants = _product(matrix, weights)
    picked = _some(rows)
    operand_bytes = x.size if weights == "int8" else x.nbytes
    return Case(
        {"weights": weights, "rows": rows, "columns": columns, "depth": depth},
        _model(nodes, {"x": x}, constants),
        {"x": x},
        2 * rows * columns * depth,
        operand_bytes + sum(each.nbytes for each in constants.values()) + 4 * rows * columns,
        lambda y: (y[picked], x[picked].astype(np.float64) @ matrix),
        ("quantize",),
    )


def _product(matrix: Array, weights: WeightType) -> tuple[list[onnx.NodeProto], dict[str, Array]]:
    if weights == "float32":
        return [helper.make_node("MatMul", ["x", "w"], [OUTPUT])], {"w": matrix.astype(np.float32)}
    if weights == "int8":
        # Quantized on the device, as in a model: bytes from the host would be packed differently.
        return [
            helper.make_node("DynamicQuantizeLinear", ["x"], ["bytes", "scale", "zero"]),
            helper.make_node("MatMulInteger", ["bytes", "w", "zero"], [OUTPUT]),
        ], {"w": matrix}
    (depth, columns), bits = matrix.shape, int(weights[1:])
    if depth % _BLOCK:
        raise InputError(f"{weights} weights need a depth that is a multiple of {_BLOCK}")
    codes = (matrix.T.astype(np.int16) + (1 << bits - 1)).astype(np.uint8)
    packed = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    sizes: dict[str, Any] = {"K": depth, "N": columns, "bits": bits, "block_size": _BLOCK}
    node = helper.make_node("MatMulNBits", ["x", "w", "s"], [OUTPUT], domain=MICROSOFT, **sizes)
    blocks = packed.reshape(columns, depth // _BLOCK, -1)
    return [node], {"w": blocks, "s": np.ones(columns * depth // _BLOCK, np.float32)}


def attention_case(
    phase: Phase, batch: int, length: int, head_size: int, heads: int, kv_heads: int
) -> Case:
    """`length` keys in all. Encoding is not causal; the other phases add tokens to a cache."""
    causal = phase != "encode"
    queries = min(_NEW_TOKENS.get(phase, length), length)
    past = length - queries
    query = _normal(0, (batch, heads, queries, head_size))
    feeds = {"query": query}
    for seed, name in enumerate(("key", "value"), 1):
        feeds[name] = _normal(seed, (batch, kv_heads, queries, head_size))
    inputs, outputs = list(feeds), [OUTPUT]
    if past:
        for seed, name in enumerate(("key", "value"), 3):
            feeds[f"past_{name}"] = _normal(seed, (batch, kv_heads, past, head_size))
        inputs += ["", "past_key", "past_value"]
        outputs += ["present_key", "present_value"]
    node = helper.make_node("Attention", inputs, outputs, is_causal=int(causal))

    def sample(y: Array) -> tuple[Array, Array]:
        """Some queries of the last head of the last sequence."""
        picked = _some(queries)
        keys, values = (
            np.concatenate([feeds[n][-1, -1] for n in (f"past_{name}", name) if n in feeds])
            for name in ("key", "value")
        )
        scores = query[-1, -1, picked].astype(np.float64) @ keys.T / np.sqrt(head_size)
        if causal:
            scores[np.arange(length) > past + picked[:, None]] = -np.inf
        shares = np.exp(scores - scores.max(axis=1, keepdims=True))
        return y[-1, -1, picked], shares / shares.sum(axis=1, keepdims=True) @ values

    pairs = queries * past + queries * (queries + 1) // 2 if causal else queries * length
    sizes = {"batch": batch, "queries": queries, "keys": length, "head size": head_size}
    return Case(
        {"phase": phase, **sizes, "heads": heads, "kv heads": kv_heads},
        _model([node], feeds, {}),
        feeds,
        4 * batch * heads * pairs * head_size,
        query.nbytes + sum(each.nbytes for each in feeds.values()),
        sample,
        ("past-state", "present-state", "other"),
    )


def _normal(seed: int, shape: tuple[int, ...]) -> Array:
    count = min(count_elements(shape), _PERIOD)
    return np.resize(np.random.default_rng(seed).standard_normal(count, np.float32), shape)


def _some(count: int) -> Array:
    """The first, the last and a few between."""
    return np.unique(np.linspace(0, count - 1, _CHECKED_ROWS).astype(int))


def _model(
    nodes: Sequence[onnx.NodeProto], feeds: Mapping[str, Array], constants: Mapping[str, Array]
) -> onnx.ModelProto:
    inputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape)
        for name, array in feeds.items()
    ]
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "case", inputs, [onnx.ValueInfoProto(name=OUTPUT)], weights)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
