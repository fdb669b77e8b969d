"""The model builders, judged by onnxruntime on the CPU."""

import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from wgpu_ep.cpu import open_on_cpu
from wgpu_ep.errors import InputError, ModelError, UnsupportedError, WgpuEpError
from wgpu_ep.models import SEEDED, pretrained, seeded, store
from wgpu_ep.models.demo import load_task
from wgpu_ep.models.encoder import write_encoder
from wgpu_ep.models.forms import QATTENTION_FORMS, FloatForm
from wgpu_ep.models.graph import Graph
from wgpu_ep.models.quantize import quantize_blocks, quantize_bytes
from wgpu_ep.models.weights import Config, SeededWeights

IDS = np.random.default_rng(0).integers(0, 256, (2, 12))
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "green", "blue"]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WGPU_EP_CACHE", str(tmp_path / "cache"))


def run(path, ids, past=(), mask=None):
    """Run any of the architectures; `past` is the state outputs of an earlier run."""
    session = open_on_cpu(path)
    batch, length = ids.shape
    start = past[0].shape[-2] if past else 0
    known = {
        "input_ids": ids,
        "token_type_ids": ids % 2,
        "position_ids": np.tile(np.arange(start, start + length), (batch, 1)),
        "attention_mask": np.ones((batch, start + length), np.int64) if mask is None else mask,
    }
    states = [x for x in session.get_inputs() if x.name not in known]
    for index, state in enumerate(states):
        shape = [{"batch": batch, "past_sequence": 0}.get(size, size) for size in state.shape]
        known[state.name] = past[index] if past else np.zeros(shape, np.float32)
    return session.run(None, {x.name: known[x.name] for x in session.get_inputs()})


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def write_checkpoint(folder, **settings):
    """A tiny BERT folder, with the weights of the seeded model."""
    config = {**SEEDED["tiny-bert"], **settings}
    tensors = {}

    class RecordedWeights(SeededWeights):
        def tensor(self, name, *shape):
            tensors[f"bert.{name}"] = super().tensor(name, *shape)
            return tensors[f"bert.{name}"]

    write_encoder(FloatForm(Graph("recorded")), Config(config, "test"), RecordedWeights())
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text("{}")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return folder


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path / "checkpoint")


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file(dict(edit(name, values) for name, values in load_file(path).items()), path)


def rebuilds(build, *arguments):
    messages = []
    build(*arguments, progress=messages.append)
    return any(message.startswith("Building") for message in messages)


@pytest.mark.parametrize(
    ("name", "form", "bound"),
    [
        *((name, form, 0.04) for name in ("tiny-bert", "tiny-gpt2") for form in QATTENTION_FORMS),
        ("tiny-bert", "float16", 0.003),
        ("tiny-llama", "q8", 0.02),
        ("tiny-llama", "q4", 0.3),
    ],
)
def test_form_agrees_with_float32(name, form, bound):
    actual, expected = (run(seeded(name, each), IDS) for each in (form, "float32"))
    for output, reference in zip(actual, expected, strict=True):
        assert output.dtype == np.float32
        assert 0 < distance(output, reference) < bound


def test_qattention_form_has_the_nodes_of_a_quantized_export():
    model = onnx.load(seeded("tiny-bert"))
    onnx.checker.check_model(model)
    assert Counter(node.op_type for node in model.graph.node) == {
        "QEmbedLayerNormalization": 1,
        "QAttention": 2,
        "DynamicQuantizeLinear": 8,
        "MatMulInteger": 6,
        "Cast": 3 + 6,
        "Mul": 12,
        "BiasGelu": 2,
        "SkipLayerNormalization": 4,
    }
    names = {node.name for node in model.graph.node}
    assert len(names - {""}) == len(model.graph.node)


@pytest.mark.parametrize("name", ["tiny-bert", "tiny-gpt2"])
@pytest.mark.parametrize("form", QATTENTION_FORMS)
def test_qattention_weights_are_stored_as_the_form_says(name, form):
    graph = onnx.load(seeded(name, form)).graph
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    layouts = [
        (stored[node.input[1]].dtype, stored[node.input[4]].shape)
        for node in graph.node
        if node.op_type == "QAttention"
    ]
    dtype = np.uint8 if "uint8" in form else np.int8
    assert layouts == 2 * [(dtype, () if "per-tensor" in form else (192,))]


def test_encoder_ignores_masked_padding():
    path = seeded("tiny-bert")
    mask = np.tile(np.arange(12) < 3, (2, 1)).astype(np.int64)
    (unpadded,) = run(path, IDS[:, :3])
    masked, unmasked = (run(path, IDS, mask=each)[0][:, :3] for each in (mask, None))
    assert distance(masked, unpadded) < distance(unmasked, unpadded) / 5


@pytest.mark.parametrize("name", ["tiny-gpt2", "tiny-llama"])
def test_decoding_with_past_matches_one_pass(name):
    path = seeded(name, "float32")
    whole = run(path, IDS)
    logits, *present = run(path, IDS[:, -1:], past=run(path, IDS[:, :-1])[1:])
    assert distance(logits, whole[0][:, -1:]) < 1e-5
    assert distance(np.stack(present), np.stack(whole[1:])) < 1e-5


@pytest.mark.parametrize("signed", [True, False])
def test_bytes_are_within_half_a_step(signed):
    weight = SeededWeights().tensor("weight", 40, 3) * np.float32([1, 100, 0])
    values, scale, zero_point = quantize_bytes(weight, signed=signed, per_column=True)
    restored = (values.astype(np.float32) - zero_point) * scale
    assert (np.abs(restored - weight) <= 0.501 * scale).all()
    assert not restored[:, 2].any()


def test_blocks_are_padded_and_packed_low_bits_first():
    packed, scales = quantize_blocks(np.float32([[16], [-6], [2]]), bits=4, block_size=16)
    assert scales.tolist() == [[-2]]
    assert packed.tolist() == [[[0xB0, 0x87, *6 * [0x88]]]]


@pytest.mark.parametrize(
    ("edit", "bound"),
    [
        (lambda name, x: (name.removeprefix("bert."), x), 0),
        (lambda name, x: (name.replace("LayerNorm.weight", "LayerNorm.gamma"), x), 0),
        (lambda name, x: (name, x.astype(ml_dtypes.bfloat16)), 0.01),
    ],
    ids=["no prefix", "old norm names", "bfloat16"],
)
def test_checkpoint_gives_the_model_of_its_weights(checkpoint, edit, bound):
    edit_tensors(checkpoint, edit)
    (actual,) = run(pretrained(checkpoint, "float32"), IDS)
    assert distance(actual, run(seeded("tiny-bert", "float32"), IDS)[0]) <= bound


def test_classifier_pools_the_first_token_with_tanh(tmp_path):
    folder = write_checkpoint(tmp_path / "model", architectures=["BertForSequenceClassification"])
    first_token = run(seeded("tiny-bert", "float32"), IDS)[0][:, 0]
    pooler = SeededWeights().linear("pooler.dense", 64, 64)
    classifier = SeededWeights().linear("classifier", 64, 2)
    pooled = np.tanh(first_token @ pooler.weight + pooler.bias)
    (logits,) = run(pretrained(folder, "float32"), IDS)
    assert distance(logits, pooled @ classifier.weight + classifier.bias) < 1e-5


@pytest.mark.parametrize(
    ("head", "task_name", "questions"),
    [("ForSequenceClassification", "sentiment", 1), ("ForMaskedLM", "fill-mask", 2)],
)
def test_local_checkpoint_brings_its_own_task_and_labels(tmp_path, head, task_name, questions):
    settings = {"id2label": dict(enumerate(WORDS)), "vocab_size": len(WORDS)}
    folder = write_checkpoint(tmp_path / "model", architectures=[f"Bert{head}"], **settings)
    task = load_task(model=folder)
    texts = ["Red [MASK] blue [MASK]"]
    (feed,) = task.feeds(texts)
    answers = task.answers(texts, open_on_cpu(task.model_file()).run(None, feed))
    assert (task.name, len(answers)) == (task_name, questions)
    assert feed["input_ids"].tolist() == [[2, 5, 4, 7, 4, 3]]
    assert {choice.label for answer in answers for choice in answer.choices} <= set(WORDS)


def test_fill_mask_needs_a_mask(tmp_path):
    task = load_task(model=write_checkpoint(tmp_path / "model", architectures=["BertForMaskedLM"]))
    with pytest.raises(InputError, match=r"'red green' has no \[MASK\]"):
        task.feeds(["red green"])


def test_cache_builds_each_form_once():
    assert rebuilds(seeded, "tiny-bert")
    assert rebuilds(seeded, "tiny-bert", "float32")
    assert not rebuilds(seeded, "tiny-bert")


def test_concurrent_callers_share_one_build():
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda _: rebuilds(seeded, "tiny-bert"), range(4))) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:1000]),
        lambda path: path.write_bytes(path.read_bytes()[::-1]),
        lambda path: path.with_suffix(".receipt").unlink(),
        lambda path: path.rename(path.with_suffix(".partial")),
    ],
    ids=["truncated", "same size", "no receipt", "interrupted"],
)
def test_damaged_cache_is_rebuilt(damage):
    path = seeded("tiny-bert")
    content = path.read_bytes()
    damage(path)
    assert rebuilds(seeded, "tiny-bert")
    assert path.read_bytes() == content
    assert not path.with_suffix(".partial").exists()


def test_changed_checkpoint_or_builder_is_rebuilt(checkpoint, monkeypatch):
    pretrained(checkpoint)
    assert not rebuilds(pretrained, checkpoint)
    edit_tensors(checkpoint, lambda name, x: (name, -x))
    assert rebuilds(pretrained, checkpoint)
    monkeypatch.setattr(store, "_builder_code", lambda: b"another release")
    assert rebuilds(pretrained, checkpoint)


def test_unusable_cache_folder_is_named(tmp_path):
    (tmp_path / "cache").write_text("a file, not a folder")
    with pytest.raises(WgpuEpError, match="WGPU_EP_CACHE"):
        seeded("tiny-bert")


@pytest.mark.parametrize("filename", ["config.json", "model.safetensors", "vocab.txt"])
@pytest.mark.parametrize("content", [None, b"", b"[1]", b"\xff" * 100])
def test_missing_or_damaged_file_is_named(checkpoint, filename, content):
    if content is None:
        (checkpoint / filename).unlink()
    else:
        (checkpoint / filename).write_bytes(content)
    with pytest.raises(ModelError, match=filename):
        load_task(model=checkpoint).model_file()


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"model_type": "t5"}, UnsupportedError, "config.json: model_type 't5'"),
        ({"architectures": ["BertForMultipleChoice"]}, UnsupportedError, "ForMultipleChoice"),
        ({"hidden_act": "relu"}, UnsupportedError, "config.json: hidden_act is 'relu'"),
        ({"hidden_size": None}, ModelError, "config.json: hidden_size must be"),
        ({"num_attention_heads": 5}, ModelError, "not a multiple of num_attention_heads"),
        ({"num_hidden_layers": 3}, ModelError, "safetensors has no tensor encoder.layer.2"),
        ({"vocab_size": 9}, ModelError, r"word_embeddings.weight has shape \(256, 64\)"),
    ],
)
def test_unsuitable_config_is_explained(checkpoint, settings, error, message):
    (checkpoint / "config.json").write_text(json.dumps({**SEEDED["tiny-bert"], **settings}))
    with pytest.raises(error, match=message):
        pretrained(checkpoint)


def test_weights_must_be_finite_floats(checkpoint):
    edit_tensors(checkpoint, lambda name, x: (name, x * np.nan))
    with pytest.raises(ModelError, match="holds NaN"):
        pretrained(checkpoint)
    edit_tensors(checkpoint, lambda name, x: (name, np.zeros(x.shape, np.int8)))
    with pytest.raises(UnsupportedError, match="holds I8"):
        pretrained(checkpoint)


def test_unknown_names_list_the_choices():
    with pytest.raises(InputError, match="tiny-bert"):
        seeded("bert-huge")
    with pytest.raises(InputError, match="q8, q4, float32"):
        seeded("tiny-llama", "qattention")
    with pytest.raises(ModelError, match="neither a folder nor one of minilm"):
        pretrained("bert-huge")


def test_only_pretrained_models_need_the_demo_extra(monkeypatch):
    for module in ("huggingface_hub", "safetensors", "tokenizers"):
        monkeypatch.setitem(sys.modules, module, None)
    assert seeded("tiny-bert").is_file()
    with pytest.raises(WgpuEpError, match="extra 'demo'"):
        pretrained("minilm")
