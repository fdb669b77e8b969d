"""GroupQueryAttention and RotaryEmbedding against onnxruntime."""

import numpy as np
import pytest
from support import DEVICES, check, kernels, make_model, node, open_session

import wgpu_ep

HEADS, SHARED, SIZE = 6, 2, 16


def floats(random, *shape):
    return random.standard_normal(shape, np.float32)


def tables(positions, pairs):
    angles = np.arange(positions)[:, None] * 0.7 ** np.arange(pairs)
    return {"cos": np.cos(angles).astype(np.float32), "sin": np.sin(angles).astype(np.float32)}


def case(length, past, lengths, packed=False, pairs=0, total=None, **attributes):
    random, batch = np.random.default_rng(0), len(lengths)
    widths = {"q": HEADS + 2 * SHARED} if packed else {"q": HEADS, "k": SHARED, "v": SHARED}
    feeds = {name: floats(random, batch, length, n * SIZE) for name, n in widths.items()}
    feeds |= {name: floats(random, batch, SHARED, past, SIZE) for name in ("past_k", "past_v")}
    feeds["seqlens"] = np.array(lengths, np.int32) - 1
    feeds["total"] = np.array(total or past + length, np.int32)
    constants = tables(100, pairs) if pairs else {}
    names = ["q", "k", "v", "past_k", "past_v", "seqlens", "total", "cos", "sin"]
    inputs = [name if name in feeds | constants else "" for name in names]
    attributes |= {"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": int(pairs > 0)}
    outputs = ["out", "present_k", "present_v"]
    return node("GroupQueryAttention", inputs, outputs, **attributes), feeds, constants


PHASES = {"prefill": (21, 0, [21, 21]), "verify": (4, 70, [74]), "decode": (1, 70, [71, 71, 71])}
FEATURES = {
    "plain": {},
    "rotary": {"pairs": 8, "packed": True},
    "the-rest": {
        "pairs": 8,
        "rotary_interleaved": 1,
        "local_window_size": 9,
        "softcap": 1.5,
        "scale": 0.4,
    },
}


@pytest.mark.parametrize("name", ["wgpu", "core"])
@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("phase", PHASES)
def test_phases(name, phase, features):
    session = check(*case(*PHASES[phase], **FEATURES[features]), DEVICES[name])
    assert ("attend_merge" in kernels(session)) == (name == "core" and phase != "prefill")


@pytest.mark.parametrize("name", ["core", "dawn"])
def test_sequences_of_different_lengths(name):
    check(*case(1, 30, [31, 4, 17], pairs=8), DEVICES[name])
    check(*case(1, 30, [12, 4], pairs=8, total=12), DEVICES[name])
    check(*case(12, 0, [12, 5], pairs=8), DEVICES[name])


@pytest.mark.parametrize("lengths", [[0], [33]])
def test_lengths_outside_the_cache_are_refused(lengths):
    attention, feeds, constants = case(1, 30, lengths)
    with pytest.raises(wgpu_ep.InputError, match=r"GroupQueryAttention.*seqlens_k"):
        open_session(make_model(attention, feeds, constants)).run(None, feeds)


def test_position_past_the_rotary_table_is_refused():
    attention, feeds, constants = case(1, 100, [101], pairs=8)
    with pytest.raises(wgpu_ep.InputError, match=r"position holds 100.*0 to 99"):
        open_session(make_model(attention, feeds, constants)).run(None, feeds)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("domain", ["", "com.microsoft"])
@pytest.mark.parametrize("shape", [(2, 5, 48), (2, 3, 5, 16)])
def test_rotary_embedding(shape, domain, interleaved):
    random = np.random.default_rng(1)
    feeds = {"x": floats(random, *shape), "at": random.integers(0, 20, (2, 5))}
    inputs = ["x", "at", "cos", "sin"] if domain else ["x", "cos", "sin", "at"]
    attributes = {"interleaved": interleaved, "num_heads": 3, "rotary_embedding_dim": 8}
    rotary = node("RotaryEmbedding", inputs, domain=domain, **attributes)
    assert set(kernels(check(rotary, feeds, tables(20, 4), opset=23))) == {"map"}


def test_rotary_embedding_from_an_offset():
    feeds = {"x": floats(np.random.default_rng(2), 2, 5, 48), "at": np.array([7])}
    rotary = node("RotaryEmbedding", ["x", "at", "cos", "sin"], domain="com.microsoft")
    check(rotary, feeds, tables(20, 8))
