"""The forms that one architecture can be written in: which operators hold its weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from wgpu_ep.models.graph import Array, Dimensions, Graph
from wgpu_ep.models.quantize import Quantized, quantize_blocks, quantize_bytes
from wgpu_ep.models.weights import Affine

TOKENS = ("batch", "sequence")


class EmbeddingTables(NamedTuple):
    word: Array
    position: Array
    segment: Array | None


class FloatForm:
    """Float weights, in the operators that onnxruntime's WebGPU provider runs fastest.

    A mask would slow that provider down, so an encoder in this form has no `attention_mask`
    input: it is for batches without padding. Subclasses replace the layers that they quantize.
    """

    def __init__(self, graph: Graph, dtype: type[np.floating[Any]] = np.float32) -> None:
        self.graph = graph
        self._dtype = dtype

    def node(self, operator: str, name: str, *operands: str | Array, **attributes: Any) -> str:
        """Add a node whose array operands are floats, stored in this form's precision."""
        stored = (x if isinstance(x, str) else x.astype(self._dtype, copy=False) for x in operands)
        return self.graph.node(operator, name, *stored, **attributes)

    def output(self, value: str, name: str, shape: Dimensions) -> None:
        if self._dtype is not np.float32:
            value = self.graph.node("Cast", f"{name}.float32", value, to=TensorProto.FLOAT)
        self.graph.output(value, name, shape)

    def lookup(self, name: str, table: Array, ids: str) -> str:
        return self.node("Gather", name, table, ids)

    def matmul(self, name: str, x: str, weight: Array) -> str:
        return self.node("MatMul", name, x, weight)

    def linear(self, name: str, x: str, layer: Affine) -> str:
        return self.node("Add", f"{name}.bias", self.matmul(name, x, layer.weight), layer.bias)

    def activated(self, operator: str, name: str, x: str, layer: Affine) -> str:
        """A linear layer, then an activation that adds the bias itself."""
        product = self.matmul(name, x, layer.weight)
        return self.node(operator, f"{name}.activation", product, layer.bias)

    def encoder_embedding(
        self, tables: EmbeddingTables, norm: Affine, epsilon: float
    ) -> tuple[str, str | None]:
        """Declare an encoder's inputs. Returns the embeddings, and the mask for its attention."""
        graph = self.graph
        x = self.lookup("embeddings.word", tables.word, graph.input("input_ids", TOKENS))
        length = graph.node("Shape", "embeddings.length", x, start=1, end=2)
        table = tables.position.astype(self._dtype)
        positions = graph.node("Slice", "embeddings.position", table, np.zeros(1, np.int64), length)
        x = self.node("Add", "embeddings.add_position", x, positions)
        if tables.segment is not None:
            segment_ids = graph.input("token_type_ids", TOKENS)
            segments = self.lookup("embeddings.segment", tables.segment, segment_ids)
            x = self.node("Add", "embeddings.add_segment", x, segments)
        return self.node("LayerNormalization", "embeddings", x, *norm, epsilon=epsilon), None

    def encoder_attention(
        self, name: str, x: str, qkv: Affine, heads: int, mask: str | None
    ) -> str:
        packed = self.linear(f"{name}.qkv", x, qkv)
        parts = self.graph.node_with_outputs(
            "Split", f"{name}.split", [packed], ["key", "value"], axis=2
        )
        return self.graph.node("MultiHeadAttention", name, *parts, num_heads=heads)

    def causal_attention(
        self, name: str, x: str, qkv: Affine, heads: int, mask: str, past: str
    ) -> Sequence[str]:
        """Returns the output and the present state."""
        return self.graph.node_with_outputs(
            "Attention", name, [x, *qkv, mask, past], ["present"], num_heads=heads, unidirectional=1
        )


class BlockForm(FloatForm):
    """Weights of a few bits with a scale for each block; activations stay float32."""

    _BLOCK_SIZE = 32

    def __init__(self, graph: Graph, bits: int) -> None:
        super().__init__(graph)
        self._bits = bits

    def matmul(self, name: str, x: str, weight: Array) -> str:
        inputs, outputs = weight.shape
        return self.graph.node(
            "MatMulNBits",
            name,
            x,
            *quantize_blocks(weight, self._bits, self._BLOCK_SIZE),
            K=inputs,
            N=outputs,
            bits=self._bits,
            block_size=self._BLOCK_SIZE,
        )


class QAttentionForm(FloatForm):
    """The nodes that onnxruntime's `quantize_dynamic` writes for a fused transformer."""

    def __init__(self, graph: Graph, *, signed: bool, per_column: bool) -> None:
        super().__init__(graph)
        self._quantize_weight = partial(quantize_bytes, signed=signed, per_column=per_column)

    def lookup(self, name: str, table: Array, ids: str) -> str:
        values, scale, zero_point = _quantize_table(table)
        rows = self.graph.node("Gather", name, values, ids)
        return self.graph.node("DequantizeLinear", f"{name}.dequantize", rows, scale, zero_point)

    def matmul(self, name: str, x: str, weight: Array) -> str:
        graph = self.graph
        x, x_scale, x_zero_point = self._quantize_activation(name, x)
        values, scale, zero_point = self._quantize_weight(weight)
        scales = graph.node("Mul", f"{name}.scales", x_scale, scale)
        product = graph.node("MatMulInteger", name, x, values, x_zero_point, zero_point)
        product = graph.node("Cast", f"{name}.float32", product, to=TensorProto.FLOAT)
        return graph.node("Mul", f"{name}.dequantize", product, scales)

    def encoder_embedding(
        self, tables: EmbeddingTables, norm: Affine, epsilon: float
    ) -> tuple[str, str | None]:
        """The mask leaves as one length for each row, so padding must be on the right."""
        graph = self.graph

        def token_input(name: str) -> str:
            return graph.int32(graph.input(name, TOKENS))

        ids, mask = token_input("input_ids"), token_input("attention_mask")
        segment_ids = None if tables.segment is None else token_input("token_type_ids")
        parts = [(None,) * 3 if x is None else _quantize_table(x) for x in (*tables, *norm)]
        values, scales, zero_points = zip(*parts, strict=True)
        x, lengths = graph.node_with_outputs(
            "QEmbedLayerNormalization",
            "embeddings",
            [ids, segment_ids, *values, mask, *scales, *zero_points],
            ["lengths"],
            epsilon=epsilon,
        )
        return x, lengths

    def encoder_attention(
        self, name: str, x: str, qkv: Affine, heads: int, mask: str | None
    ) -> str:
        operands = self._attention_operands(name, x, qkv, mask)
        return self.graph.node("QAttention", name, *operands, num_heads=heads)

    def causal_attention(
        self, name: str, x: str, qkv: Affine, heads: int, mask: str, past: str
    ) -> Sequence[str]:
        operands = [*self._attention_operands(name, x, qkv, mask), past]
        return self.graph.node_with_outputs(
            "QAttention", name, operands, ["present"], num_heads=heads, unidirectional=1
        )

    def _attention_operands(
        self, name: str, x: str, qkv: Affine, mask: str | None
    ) -> list[str | Array | None]:
        x, x_scale, x_zero_point = self._quantize_activation(name, x)
        values, scale, zero_point = self._quantize_weight(qkv.weight)
        return [x, values, qkv.bias, x_scale, scale, mask, x_zero_point, zero_point]

    def _quantize_activation(self, name: str, x: str) -> list[str]:
        return self.graph.node_with_outputs(
            "DynamicQuantizeLinear", f"{name}.quantize", [x], ["scale", "zero_point"]
        )


def _quantize_table(table: Array) -> Quantized:
    """Embedding tables are uint8 with one scale, whatever the other weights are."""
    return quantize_bytes(table, signed=False, per_column=False)


QATTENTION_FORMS: dict[str, Callable[[Graph], FloatForm]] = {
    "qattention": partial(QAttentionForm, signed=True, per_column=True),
    "qattention-per-tensor": partial(QAttentionForm, signed=True, per_column=False),
    "qattention-uint8": partial(QAttentionForm, signed=False, per_column=True),
    "qattention-uint8-per-tensor": partial(QAttentionForm, signed=False, per_column=False),
}
FORMS: dict[str, Callable[[Graph], FloatForm]] = {
    **QATTENTION_FORMS,
    "q8": partial(BlockForm, bits=8),
    "q4": partial(BlockForm, bits=4),
    "float32": FloatForm,
    "float16": partial(FloatForm, dtype=np.float16),
}
