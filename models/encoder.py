"""BERT and DistilBERT: one body under two sets of names, and three heads."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from wgpu_ep.errors import UnsupportedError
from wgpu_ep.models.forms import TOKENS, EmbeddingTables, FloatForm
from wgpu_ep.models.graph import Array
from wgpu_ep.models.weights import Affine, Config, Weights


class Head(Enum):
    """Each value is how the checkpoint's class name ends."""

    HIDDEN_STATES = "Model"
    CLASSIFIER = "ForSequenceClassification"
    MASKED_LM = "ForMaskedLM"


@dataclass(frozen=True)
class _Dialect:
    """What a family calls its settings and its layers."""

    width_key: str
    inner_width_key: str
    layers_key: str
    heads_key: str
    activation_key: str
    has_segments: bool
    layer: str
    query_key_value: tuple[str, str, str]
    attention_output: tuple[str, str]  # linear layer, norm
    expand: str
    contract: tuple[str, str]  # linear layer, norm
    pooler: str
    pooler_activation: str
    transform: tuple[str, str]  # linear layer, norm
    vocabulary: str
    vocabulary_bias: str


_DIALECTS = {
    "bert": _Dialect(
        width_key="hidden_size",
        inner_width_key="intermediate_size",
        layers_key="num_hidden_layers",
        heads_key="num_attention_heads",
        activation_key="hidden_act",
        has_segments=True,
        layer="encoder.layer",
        query_key_value=("attention.self.query", "attention.self.key", "attention.self.value"),
        attention_output=("attention.output.dense", "attention.output.LayerNorm"),
        expand="intermediate.dense",
        contract=("output.dense", "output.LayerNorm"),
        pooler="pooler.dense",
        pooler_activation="Tanh",
        transform=("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"),
        vocabulary="cls.predictions.decoder",
        vocabulary_bias="cls.predictions.bias",
    ),
    "distilbert": _Dialect(
        width_key="dim",
        inner_width_key="hidden_dim",
        layers_key="n_layers",
        heads_key="n_heads",
        activation_key="activation",
        has_segments=False,
        layer="transformer.layer",
        query_key_value=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_output=("attention.out_lin", "sa_layer_norm"),
        expand="ffn.lin1",
        contract=("ffn.lin2", "output_layer_norm"),
        pooler="pre_classifier",
        pooler_activation="Relu",
        transform=("vocab_transform", "vocab_layer_norm"),
        vocabulary="vocab_projector",
        vocabulary_bias="vocab_projector.bias",
    ),
}


def head_of(config: Config) -> Head:
    """The head that an encoder's config asks for."""
    model_type = config.values.get("model_type")
    classes = config.values.get("architectures") or [Head.HIDDEN_STATES.value]
    class_name = str(classes[0] if isinstance(classes, list) else classes)
    if str(model_type) in _DIALECTS:
        for head in Head:
            if class_name.endswith(head.value):
                return head
    raise UnsupportedError(
        f"{config.source}: {class_name} of type {model_type!r} is not a BERT or DistilBERT that "
        "gives hidden states, classifies a sequence or fills a mask"
    )


def has_segments(config: Config) -> bool:
    """Whether the encoder takes `token_type_ids`."""
    return _DIALECTS[config.values["model_type"]].has_segments


def class_labels(config: Config) -> list[str]:
    names = config.section("id2label").values
    count = len(names) or config.size("num_labels", 2)
    return [str(names.get(str(index), f"LABEL_{index}")) for index in range(count)]


def write_encoder(form: FloatForm, config: Config, weights: Weights) -> None:
    """Output: `last_hidden_state`, or `logits` over the classes or the vocabulary."""
    _Encoder(form, config, weights).write(head_of(config))


class _Encoder:
    def __init__(self, form: FloatForm, config: Config, weights: Weights) -> None:
        self.form, self.config, self.weights = form, config, weights
        self.names = names = _DIALECTS[config.values["model_type"]]
        config.require(
            position_embedding_type="absolute", is_decoder=False, **{names.activation_key: "gelu"}
        )
        self.heads = config.size(names.heads_key)
        self.width = self.heads * config.head_size(names.width_key, names.heads_key)
        self.epsilon = config.number("layer_norm_eps", 1e-12)

    def write(self, head: Head) -> None:
        tables = EmbeddingTables(
            self._table("word", "vocab_size"),
            self._table("position", "max_position_embeddings"),
            self._table("token_type", "type_vocab_size") if self.names.has_segments else None,
        )
        norm = self.weights.norm("embeddings.LayerNorm", self.width)
        x, mask = self.form.encoder_embedding(tables, norm, self.epsilon)
        for index in range(self.config.size(self.names.layers_key)):
            x = self._layer(index, x, mask)
        match head:
            case Head.HIDDEN_STATES:
                self.form.output(x, "last_hidden_state", (*TOKENS, self.width))
            case Head.CLASSIFIER:
                self._classify(x)
            case Head.MASKED_LM:
                self._predict_tokens(x, tables.word)

    def _table(self, kind: str, rows_key: str) -> Array:
        name = f"embeddings.{kind}_embeddings.weight"
        return self.weights.tensor(name, self.config.size(rows_key), self.width)

    def _layer(self, index: int, x: str, mask: str | None) -> str:
        form, weights, names, width = self.form, self.weights, self.names, self.width
        name, stored = f"layer{index}", f"{names.layer}.{index}"
        inner_width = self.config.size(names.inner_width_key)

        def add_to_residual(step: str, y: str, y_width: int, layers: tuple[str, str]) -> str:
            linear = weights.linear(f"{stored}.{layers[0]}", y_width, width)
            norm = weights.norm(f"{stored}.{layers[1]}", width)
            operands = (form.matmul(step, y, linear.weight), x, *norm, linear.bias)
            return form.node(
                "SkipLayerNormalization", f"{step}.norm", *operands, epsilon=self.epsilon
            )

        parts = [weights.linear(f"{stored}.{part}", width, width) for part in names.query_key_value]
        qkv = Affine(*(np.concatenate(tensors, axis=-1) for tensors in zip(*parts, strict=True)))
        attended = form.encoder_attention(f"{name}.attention", x, qkv, self.heads, mask)
        x = add_to_residual(f"{name}.attention_output", attended, width, names.attention_output)
        expand = weights.linear(f"{stored}.{names.expand}", width, inner_width)
        inner = form.activated("BiasGelu", f"{name}.expand", x, expand)
        return add_to_residual(f"{name}.contract", inner, inner_width, names.contract)

    def _classify(self, x: str) -> None:
        form, weights, width = self.form, self.weights, self.width
        classes = len(class_labels(self.config))
        x = form.graph.node("Gather", "first_token", x, np.zeros((), np.int64), axis=1)
        x = form.linear("pooler", x, weights.linear(self.names.pooler, width, width))
        x = form.node(self.names.pooler_activation, "pooler.activation", x)
        x = form.linear("classifier", x, weights.linear("classifier", width, classes))
        form.output(x, "logits", ("batch", classes))

    def _predict_tokens(self, x: str, words: Array) -> None:
        form, weights, names, width = self.form, self.weights, self.names, self.width
        linear, norm = names.transform
        x = form.activated("BiasGelu", "transform", x, weights.linear(linear, width, width))
        gain, bias = weights.norm(norm, width)
        x = form.node("LayerNormalization", "transform.norm", x, gain, bias, epsilon=self.epsilon)
        tied = self.config.values.get("tie_word_embeddings", True)
        vocabulary = Affine(
            weights.vocabulary_matrix(names.vocabulary, words, tied=tied),
            weights.tensor(names.vocabulary_bias, len(words)),
        )
        form.output(form.linear("vocabulary", x, vocabulary), "logits", (*TOKENS, len(words)))
