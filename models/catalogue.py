"""The named models, and the way from a name to an ONNX file."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from wgpu_ep.errors import InputError, ModelError, UnsupportedError
from wgpu_ep.models.checkpoint import Checkpoint, FolderCheckpoint, HubCheckpoint
from wgpu_ep.models.encoder import write_encoder
from wgpu_ep.models.forms import FORMS, QATTENTION_FORMS, FloatForm
from wgpu_ep.models.gpt2 import write_gpt2
from wgpu_ep.models.graph import Graph
from wgpu_ep.models.llama import write_llama
from wgpu_ep.models.store import Progress, cached_model, silent
from wgpu_ep.models.weights import Config, SeededWeights, Weights

PRETRAINED = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "bert-base": "google-bert/bert-base-uncased",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


def _bert(layers: int, width: int, heads: int, vocabulary: int = 30522) -> dict[str, Any]:
    return {
        "model_type": "bert",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
    }


def _gpt2(layers: int, width: int, heads: int, vocabulary: int) -> dict[str, Any]:
    sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "vocab_size": vocabulary}
    return {"model_type": "gpt2", "n_positions": 1024, **sizes}


def _llama(
    layers: int, width: int, heads: int, vocabulary: int, *, key_heads: int
) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": 8 * width // 3,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100_000,
        "tie_word_embeddings": True,
    }


SEEDED: dict[str, Mapping[str, Any]] = {
    "bert-base": _bert(layers=12, width=768, heads=12),
    "bert-large": _bert(layers=24, width=1024, heads=16),
    "minilm": _bert(layers=6, width=384, heads=12),
    "distilgpt2": _gpt2(layers=6, width=768, heads=12, vocabulary=50257),
    "smollm2": _llama(layers=30, width=576, heads=9, vocabulary=49152, key_heads=3),
    "tiny-bert": _bert(layers=2, width=64, heads=2, vocabulary=256),
    "tiny-gpt2": _gpt2(layers=2, width=64, heads=2, vocabulary=256),
    "tiny-llama": _llama(layers=2, width=96, heads=6, vocabulary=256, key_heads=2),
}


class _Architecture(NamedTuple):
    write: Callable[[FloatForm, Config, Weights], None]
    forms: tuple[str, ...]  # the first is the default


_ENCODER = _Architecture(write_encoder, (*QATTENTION_FORMS, "float32", "float16"))
_ARCHITECTURES = {
    "bert": _ENCODER,
    "distilbert": _ENCODER,
    "gpt2": _Architecture(write_gpt2, (*QATTENTION_FORMS, "float32")),
    "llama": _Architecture(write_llama, ("q8", "q4", "float32")),
}


def open_checkpoint(model: str | Path, progress: Progress = silent) -> Checkpoint:
    """A string that names a `PRETRAINED` model is that model; anything else is a folder."""
    if isinstance(model, str) and model in PRETRAINED:
        return HubCheckpoint(PRETRAINED[model], progress)
    if not Path(model).is_dir():
        raise ModelError(f"{model} is neither a folder nor one of {', '.join(PRETRAINED)}")
    return FolderCheckpoint(Path(model))


def pretrained(
    model: str | Path | Checkpoint, form: str | None = None, *, progress: Progress = silent
) -> Path:
    """The ONNX file of a `PRETRAINED` name or a checkpoint folder, built on first use."""
    checkpoint = model if isinstance(model, Checkpoint) else open_checkpoint(model, progress)
    return _model_file(
        checkpoint.name,
        checkpoint.cache_name,
        checkpoint.fingerprint(),
        checkpoint.config,
        checkpoint.weights,
        form,
        progress,
    )


def seeded(name: str, form: str | None = None, *, progress: Progress = silent) -> Path:
    """The ONNX file of a `SEEDED` shape with random weights. It needs no network and no extra."""
    if name not in SEEDED:
        raise InputError(f"there is no seeded model {name!r}; choose from {', '.join(SEEDED)}")
    config = Config(SEEDED[name], name)
    fingerprint = json.dumps(config.values)
    return _model_file(name, f"seeded-{name}", fingerprint, config, SeededWeights, form, progress)


def _model_file(
    name: str,
    cache_name: str,
    fingerprint: str,
    config: Config,
    load_weights: Callable[[], Weights],
    form: str | None,
    progress: Progress,
) -> Path:
    model_type = config.values.get("model_type")
    if (architecture := _ARCHITECTURES.get(str(model_type))) is None:
        raise UnsupportedError(
            f"{config.source}: model_type {model_type!r} is not one of {', '.join(_ARCHITECTURES)}"
        )
    form = form or architecture.forms[0]
    if form not in architecture.forms:
        raise InputError(
            f"{name} has no form {form!r}; choose from {', '.join(architecture.forms)}"
        )

    def build() -> onnx.ModelProto:
        weights = load_weights()
        progress(f"Building the {form} form of {name}")
        graph = Graph(name)
        architecture.write(FORMS[form](graph), config, weights)
        return graph.model

    return cached_model(f"{cache_name}-{form}", fingerprint, build, progress)
