"""Llama-style decoders, with the inputs and outputs that onnxruntime-genai gives them."""

import numpy as np
from onnx import TensorProto

from wgpu_ep.errors import UnsupportedError
from wgpu_ep.models.forms import TOKENS, FloatForm
from wgpu_ep.models.graph import Graph
from wgpu_ep.models.weights import Config, Weights

_STATE_PARTS = ("key", "value")


def write_llama(form: FloatForm, config: Config, weights: Weights) -> None:
    """Inputs: `input_ids`, `attention_mask`, `past_key_values.N.key` and `.value`.

    Outputs: `logits`, `present.N.key` and `.value`. A state is [batch, key heads, length, head
    size]. The mask is read as one length for each row, so padding must be on the right.
    """
    config.require(hidden_act="silu", attention_bias=False, mlp_bias=False, rope_scaling=None)
    _Llama(form, config, weights).write()


class _Llama:
    def __init__(self, form: FloatForm, config: Config, weights: Weights) -> None:
        self.form, self.graph, self.config, self.weights = form, form.graph, config, weights
        self.width = config.size("hidden_size")
        self.heads = config.size("num_attention_heads")
        self.key_heads = config.size("num_key_value_heads", self.heads)
        self.head_size = config.size("head_dim", self.width // self.heads)
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        if self.head_size % 16 or self.heads % self.key_heads:
            raise UnsupportedError(
                f"{config.source}: GroupQueryAttention needs a head size that is a multiple of 16, "
                "and num_attention_heads a multiple of num_key_value_heads"
            )

    def write(self) -> None:
        form, graph, config, weights = self.form, self.graph, self.config, self.weights
        words = weights.tensor("embed_tokens.weight", config.size("vocab_size"), self.width)
        residual = form.lookup("embeddings", words, graph.input("input_ids", TOKENS))
        shared_operands = [*_sequence_lengths(graph), *self._rotary_tables()]

        update: str | None = None
        presents = []
        for index in range(config.size("num_hidden_layers")):
            name, stored = f"layer{index}", f"layers.{index}"
            x, residual = self._add_and_normalize(
                f"{name}.attention_norm", f"{stored}.input_layernorm", residual, update
            )
            update, *present = self._attend(index, x, shared_operands)
            presents.append(present)
            x, residual = self._add_and_normalize(
                f"{name}.feed_forward_norm", f"{stored}.post_attention_layernorm", residual, update
            )
            update = self._feed_forward(name, f"{stored}.mlp", x)

        x = self._add_and_normalize("final_norm", "norm", residual, update, keep_sum=False)[0]
        tied = config.values.get("tie_word_embeddings", False)
        logits = form.matmul(
            "vocabulary", x, weights.vocabulary_matrix("lm_head", words, tied=tied)
        )
        form.output(logits, "logits", (*TOKENS, len(words)))
        for index, present in enumerate(presents):
            for part, value in zip(_STATE_PARTS, present, strict=True):
                graph.output(value, f"present.{index}.{part}", self._state_shape("total_sequence"))

    def _state_shape(self, length: str) -> tuple[int | str, ...]:
        return ("batch", self.key_heads, length, self.head_size)

    def _rotary_tables(self) -> list[str]:
        """Cosines and sines, each [positions, head size / 2]."""
        # transformers 5 moved the rotary settings into a section of their own.
        section = self.config.section("rope_parameters")
        section.require(rope_type="default")
        base = section.number("rope_theta", self.config.number("rope_theta", 10_000))
        frequencies = base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        angles = np.outer(np.arange(self.config.size("max_position_embeddings")), frequencies)
        return [
            self.graph.constant("cos_cache", np.cos(angles).astype(np.float32)),
            self.graph.constant("sin_cache", np.sin(angles).astype(np.float32)),
        ]

    def _add_and_normalize(
        self, name: str, stored: str, residual: str, update: str | None, *, keep_sum: bool = True
    ) -> list[str]:
        """Returns the RMS norm of `residual + update`, and that sum."""
        gain = self.weights.gain(stored, self.width)
        if update is None:
            operator = "SimplifiedLayerNormalization"
            return [self.graph.node(operator, name, residual, gain, epsilon=self.epsilon), residual]
        return self.graph.node_with_outputs(
            "SkipSimplifiedLayerNormalization",
            name,
            [residual, update, gain],
            [None, None, "sum"] if keep_sum else [],
            epsilon=self.epsilon,
        )

    def _attend(self, index: int, x: str, shared_operands: list[str]) -> list[str]:
        """Returns the update to the residual, then the present keys and values."""
        name, stored = f"layer{index}.attention", f"layers.{index}.self_attn"
        matrices = [
            self.weights.matrix(f"{stored}.{part}_proj", self.width, heads * self.head_size)
            for part, heads in (("q", self.heads), ("k", self.key_heads), ("v", self.key_heads))
        ]
        packed = self.form.matmul(f"{name}.qkv", x, np.concatenate(matrices, axis=1))
        past_shape = self._state_shape("past_sequence")
        past = [
            self.graph.input(f"past_key_values.{index}.{part}", past_shape, TensorProto.FLOAT)
            for part in _STATE_PARTS
        ]
        attended, *present = self.graph.node_with_outputs(
            "GroupQueryAttention",
            name,
            [packed, None, None, *past, *shared_operands],
            _STATE_PARTS,
            num_heads=self.heads,
            kv_num_heads=self.key_heads,
            do_rotary=1,
        )
        output = self.weights.matrix(f"{stored}.o_proj", self.heads * self.head_size, self.width)
        return [self.form.matmul(f"{name}_output", attended, output), *present]

    def _feed_forward(self, name: str, stored: str, x: str) -> str:
        form, weights, width = self.form, self.weights, self.width
        inner_width = self.config.size("intermediate_size")
        gate, up = (
            form.matmul(f"{name}.{part}", x, weights.matrix(layer, width, inner_width))
            for part, layer in (("gate", f"{stored}.gate_proj"), ("up", f"{stored}.up_proj"))
        )
        sigmoid = form.node("Sigmoid", f"{name}.gate.sigmoid", gate)
        silu = form.node("Mul", f"{name}.gate.silu", gate, sigmoid)
        gated = form.node("Mul", f"{name}.gated", silu, up)
        down = weights.matrix(f"{stored}.down_proj", inner_width, width)
        return form.matmul(f"{name}.down", gated, down)


def _sequence_lengths(graph: Graph) -> list[str]:
    """GroupQueryAttention's `seqlens_k`, each row's last position, and `total_sequence_length`."""
    mask = graph.input("attention_mask", ("batch", "total_sequence"))
    one = np.ones(1, np.int64)
    lengths = graph.node("ReduceSum", "mask.lengths", mask, one, keepdims=0)
    last_positions = graph.node("Sub", "mask.last_positions", lengths, one)
    shape = graph.node("Shape", "mask.shape", mask)
    total = graph.node("Gather", "mask.total_length", shape, np.ones((), np.int64))
    return [graph.int32(last_positions), graph.int32(total)]
