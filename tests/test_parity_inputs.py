"""Seeded inputs, input files, and the distance between two tensors."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from wgpu_ep import InputError
from wgpu_ep.graph.load import load_model
from wgpu_ep.models import pretrained, seeded
from wgpu_ep.parity.distance import Limit, measure
from wgpu_ep.parity.input_files import read_inputs, text_inputs
from wgpu_ep.parity.inputs import make_inputs, make_test_inputs


def declaring(**inputs):
    """A model that has these inputs, each given as (element type, shape)."""
    declared = [helper.make_tensor_value_info(name, *kind) for name, kind in inputs.items()]
    graph = helper.make_graph([], "test", declared, declared[:1])
    return load_model(helper.make_model(graph)).model


def shapes(inputs):
    return [array.shape for array in inputs.values()]


def test_ids_fill_the_vocabulary_and_masks_pad_on_the_right():
    model = load_model(seeded("tiny-bert")).model
    inputs = make_test_inputs(model, {"batch": 16, "sequence": 200}, 0)
    assert (inputs["input_ids"].min(), inputs["input_ids"].max()) == (0, 255)
    assert set(inputs["token_type_ids"].flat) == {0, 1}
    mask = inputs["attention_mask"]
    assert mask[0].all() and mask[:, 0].all() and not mask[1:, -1].any()
    assert (np.diff(mask) <= 0).all()
    assert make_inputs(model, {"batch": 4}, 0)["attention_mask"].all()


def test_the_seed_decides_the_inputs():
    model = load_model(seeded("tiny-bert")).model
    first, again, other = (make_inputs(model, {}, seed)["input_ids"] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()


@pytest.mark.parametrize("past", ["past", "past_sequence"])
def test_positions_and_the_mask_follow_the_past(past):
    model = load_model(seeded("tiny-gpt2")).model
    inputs = make_test_inputs(model, {"sequence": 3, past: 5}, 0)
    assert inputs["position_ids"].tolist() == [[5, 6, 7]] * 2
    assert inputs["attention_mask"].shape == (2, 8) and inputs["attention_mask"][:, :6].all()
    assert inputs["past_0"].shape == (2, 2, 2, 5, 32)


@pytest.mark.parametrize("past", [0, 4])
def test_the_names_that_exporters_use(past):
    model = declaring(
        attention_mask=(TensorProto.INT64, ["batch_size", "past_sequence_length + length"]),
        encoder_hidden_states=(TensorProto.FLOAT, ["batch_size", "encoder_sequence_length", 8]),
        past_key=(TensorProto.FLOAT16, [None, 2, None, 8]),
        pixel_values=(TensorProto.FLOAT, ["batch_size", "num_channels", "height", "width"]),
        use_cache_branch=(TensorProto.BOOL, [1]),
    )
    dims = {"batch": 3, "sequence": 2, "past": past, "encoder_sequence_length": 7}
    inputs = make_inputs(model, dims, 0)
    assert shapes(inputs) == [(3, past + 2), (3, 7, 8), (3, 2, past, 8), (3, 3, 224, 224), (1,)]
    assert inputs["use_cache_branch"].tolist() == [past > 0]
    assert inputs["past_key"].dtype == np.float16


def test_axes_of_other_names_can_be_sized_apart():
    model = declaring(
        a=(TensorProto.FLOAT, ["rows", "depth"]),
        b=(TensorProto.FLOAT, ["depth", "height"]),
        c=(TensorProto.FLOAT, ["height", "width"]),
    )
    assert shapes(make_inputs(model, {"height": 5}, 0)) == [(1, 32), (32, 5), (5, 224)]


@pytest.mark.parametrize(
    ("kind", "dims", "message"),
    [
        ((TensorProto.FLOAT, ["n"]), {"bach": 2}, "no dimension 'bach'; choose from batch, n,"),
        ((TensorProto.FLOAT, ["n"]), {"n": -1}, "must not be negative"),
        ((TensorProto.FLOAT, ["n", "m"]), {"n": 10**6, "m": 10**6}, "past the limit"),
        ((TensorProto.FLOAT, None), {}, "no shape for input 'x'"),
        ((TensorProto.STRING, [1]), {}, "not a tensor of numbers"),
    ],
)
def test_inputs_that_cannot_be_made(kind, dims, message):
    with pytest.raises(InputError, match=message):
        make_inputs(declaring(x=kind), dims, 0)


PAIR = {"a": np.array([[1, 2]]), "b/c": np.array([0.5], np.float32)}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = declaring(**{"a": (TensorProto.INT64, [1, 2]), "b/c": (TensorProto.FLOAT, [1])})
    return lambda *sources: read_inputs(sources, model)


def test_every_form_of_file_reads_the_same(read, tmp_path):
    np.savez_compressed("all.npz", **PAIR)
    text = json.dumps({name: array.tolist() for name, array in PAIR.items()}, indent=1)
    (tmp_path / "unix.json").write_bytes(text.encode())
    (tmp_path / "windows.JSON").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    for number, array in enumerate(PAIR.values()):
        np.save(f"{number}.npy", array)
        onnx.save_tensor(numpy_helper.from_array(array), f"input_{number}.pb")
    for sources in (["all.npz"], ["unix.json"], ["windows.JSON"], ["a=0.npy", "b/c=1.npy"], ["."]):
        np.testing.assert_equal({k: np.array(v) for k, v in read(*sources).items()}, PAIR)


@pytest.mark.parametrize(
    ("sources", "content", "message"),
    [
        (["absent.npz"], b"", "cannot read absent.npz: No such file"),
        (["x.npz"], b"not a zip", "cannot read x.npz: .*zip"),
        (["x.json"], b'{"a": [1,', "cannot read x.json: .*line 1"),
        (["x.json"], b"[1]", "must hold an object"),
        (["x.json", "x.json"], b'{"a": 1}', "'a' is given a second time"),
        (["x.npy"], b"", "NAME=FILE.npy"),
        (["."], b"", "holds no input_0.pb"),
    ],
)
def test_a_bad_file_is_named(sources, content, message, read, tmp_path):
    for suffix in ("npz", "json", "npy"):
        (tmp_path / f"x.{suffix}").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(*sources)


def test_a_pickle_is_never_loaded(read):
    np.savez("objects.npz", a=np.array([{}], object))
    with pytest.raises(InputError, match="allow_pickle=False"):
        read("objects.npz")


@pytest.mark.hub
def test_texts_become_a_padded_batch():
    model = load_model(pretrained("minilm")).model
    inputs = text_inputs(["hello", "hello world"], "minilm", model, 0)
    assert inputs["input_ids"].tolist() == [[101, 7592, 102, 0], [101, 7592, 2088, 102]]
    assert inputs["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]
    assert not inputs["token_type_ids"].any()


def test_distances_match_their_definitions_across_chunks():
    expected = np.random.default_rng(0).standard_normal((3, 200_000), np.float32)
    actual = expected * np.float32(1.001)
    actual[2, 7] += 1
    distance = measure(actual, expected)
    x, y = actual.astype(float).ravel(), expected.astype(float).ravel()
    assert distance.relative_l2 == pytest.approx(np.linalg.norm(x - y) / np.linalg.norm(y))
    assert distance.cosine == pytest.approx(x @ y / np.linalg.norm(x) / np.linalg.norm(y))
    assert (distance.max_abs, distance.worst.index) == (np.abs(x - y).max(), (2, 7))


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], True),
        ([-np.inf], [np.inf], False),
        ([1], [np.nan], False),
        ([-3.4e38, 1.1], [-3.4e38, 1], False),  # a mask's fill hides nothing
        ([1e-20], [0], False),
        ([], [], True),
        ([[1]], [1], False),
    ],
)
def test_special_values(actual, expected, agrees):
    distance = measure(np.array(actual, np.float32), np.array(expected, np.float32))
    assert Limit.of(distance, 1e-5, 0).admits(distance) == agrees


def test_integers_too_large_for_a_float_must_still_be_equal():
    assert not Limit().admits(measure(np.array([2**60 + 1]), np.array([2**60])))
