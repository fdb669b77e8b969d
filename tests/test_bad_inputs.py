"""Bad inputs give an error that names them, and the next call is right. Odd ones simply work."""

import numpy as np
import pytest
from support import DEVICES, assert_matches, make_model, node, open_session, reference

import wgpu_ep
from wgpu_ep.models import seeded

IDS = np.random.default_rng(0).integers(0, 256, (2, 8))


def tokens(ids):
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids % 2}


GOOD = tokens(IDS)


@pytest.fixture(scope="module", params=["wgpu", "dawn", "matrix"])
def options(request):
    """The matrix kernel is here because it runs without the runtime's bounds checks."""
    return DEVICES[request.param]


@pytest.fixture(scope="module")
def bert(options):
    session = open_session(seeded("tiny-bert"), options)
    return session, session.run(None, GOOD)


def with_id(value):
    ids = IDS.copy()
    ids[1, 5] = value
    return GOOD | {"input_ids": ids}


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({"input_ids": IDS}, "'attention_mask' is missing"),
        (GOOD | {"pixels": IDS}, "'pixels' is unknown"),
        ([IDS], "dict"),
        (GOOD | {"input_ids": IDS[0]}, r"'input_ids' has shape \[8\]"),
        (GOOD | {"input_ids": IDS * 1.0}, "'input_ids' is float64"),
        (GOOD | {"input_ids": [["a"]]}, "input_ids"),
        (GOOD | {"input_ids": None}, "input_ids"),
        (GOOD | {"input_ids": [[1.5, np.nan]]}, "'input_ids' has values that do not fit int64"),
        (GOOD | {"input_ids": [[1], [2, 3]]}, "'input_ids' is not an array"),
        (GOOD | {"attention_mask": np.ones((2, 5), int)}, r"\[2, 5\]"),
        (GOOD | {"attention_mask": np.ones((3, 8), int)}, r"\[3, 8\]"),
        (GOOD | {"token_type_ids": np.zeros((2, 5), int)}, r"\[2, 5"),
        (GOOD | {"token_type_ids": IDS}, "'token_type_ids' holds"),
        (with_id(256), "'input_ids' holds 256"),
        (with_id(-257), "'input_ids' holds -257"),
        (with_id(2**31), "input_ids"),
        (tokens(np.ones((1, 513), int)), "512"),
    ],
)
def test_bad_input_is_named(bert, feeds, cause):
    session, expected = bert
    with pytest.raises(wgpu_ep.WgpuEpError, match=cause):
        session.run(None, feeds)
    assert_matches(session.run(None, GOOD), expected, 0)


@pytest.mark.parametrize("names", [["nothing"], "logits"])
def test_bad_output_name(bert, names):
    with pytest.raises(wgpu_ep.InputError, match="give a list from"):
        bert[0].run(names, GOOD)


@pytest.mark.parametrize("shape", [(0, 8), (2, 0), (0, 0)])
def test_empty_input_gives_empty_output(bert, shape):
    session, expected = bert
    result = session.run(None, tokens(np.zeros(shape, int)))[0]
    assert result.shape == (*shape, expected[0].shape[-1])
    assert_matches(session.run(None, GOOD), expected, 0)


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        lambda array: array.astype(float).tolist(),
        np.asfortranarray,
        lambda array: np.repeat(array, 2, axis=1)[:, ::2],
        lambda array: array[::-1].copy()[::-1],
        lambda array: np.broadcast_to(array, array.shape),
        lambda array: array.astype(np.int32),
        lambda array: array.astype(">i8"),
    ],
    ids=["list", "1.0", "fortran", "strided", "reversed", "read-only", "int32", "big-endian"],
)
def test_other_forms_of_an_array_simply_work(bert, form):
    session, expected = bert
    assert_matches(session.run(None, {name: form(ids) for name, ids in GOOD.items()}), expected, 0)


def test_an_index_computed_on_the_gpu_is_checked(options):
    feeds = {"x": np.float32([0, 3, 1])}
    nodes = [node("Cast", ["x"], ["ids"], to=7), node("Gather", ["table", "ids"], name="pick")]
    model = make_model(nodes, feeds, {"table": np.float32([5, 6, 7, 8])})
    session = open_session(model, options)
    for bad in (4, -5, 2e9, np.inf):
        with pytest.raises(wgpu_ep.InputError, match=r"pick.*out of range"):
            session.run(None, {"x": np.float32([0, bad, 1])})
    assert_matches(session.run(None, feeds), reference(model, feeds))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_spread_as_on_the_cpu(options, value):
    random = np.random.default_rng(1)
    good = {"x": random.standard_normal((3, 8), np.float32)}
    constants = {"w": random.standard_normal((8, 8), np.float32), "g": np.ones(8, np.float32)}
    nodes = [
        node("Relu", ["x"], ["rectified"]),
        node("MatMul", ["x", "w"], ["product"]),
        node("LayerNormalization", ["x", "g"], ["normal"]),
        node("Softmax", ["x"], ["shares"]),
    ]
    model = make_model(nodes, good, constants, [each.output[0] for each in nodes])
    bad = {"x": good["x"].copy()}
    bad["x"][1, 2] = value
    session = open_session(model, options)
    for feeds in (bad, good):
        assert_matches(session.run(None, feeds), reference(model, feeds))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_quantizing_nan_or_infinity_never_gives_plausible_numbers(options, value):
    good = {"x": np.linspace(-1, 1, 16, dtype=np.float32)}
    nodes = [
        node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        node("DequantizeLinear", ["q", "scale", "zero"]),
    ]
    model = make_model(nodes, good)
    session = open_session(model, options)
    bad = {"x": np.where(np.arange(16) == 3, value, good["x"]).astype(np.float32)}
    assert not np.isfinite(session.run(None, bad)[0]).any()
    assert_matches(session.run(None, good), reference(model, good))
