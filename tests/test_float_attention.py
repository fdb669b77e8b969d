"""onnxruntime's Attention and MultiHeadAttention, and ONNX's Attention."""

import numpy as np
import pytest
from sketch import families, floats
from support import check, make_model, node, open_session

import wgpu_ep
from wgpu_ep.registry import MICROSOFT

LOWEST = float(np.finfo(np.float32).min)
LEFT_PADDED = np.array([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]], np.int32)
INPUTS = {
    (MICROSOFT, "Attention"): "x w bias mask past attention_bias",
    (MICROSOFT, "MultiHeadAttention"): "q k v bias mask attention_bias past_key past_value",
    ("", "Attention"): "q k v mask past_key past_value lengths",
}


def attention_node(identifier, case, outputs):
    """The node and its feeds, from arrays and attributes in one dict. None leaves an input out."""
    names = INPUTS[identifier].split()
    feeds = {name: case[name] for name in names if case.get(name) is not None}
    attributes = {name: value for name, value in case.items() if name not in names}
    inputs = [name if name in feeds else "" for name in names]
    results = [f"y{position}" for position in range(outputs)]
    return node(identifier[1], inputs, results, domain=identifier[0], **attributes), feeds


def run(identifier, case, outputs=1, **keywords):
    session = check(*attention_node(identifier, case, outputs), opset=24, **keywords)
    assert families(session).count("attend") == 1


PACKED = MICROSOFT, "Attention"
PACKED_BASE = {"x": floats(2, 5, 8), "w": floats(8, 48) / 3, "bias": floats(48), "num_heads": 2}
PACKED_CASES = {
    "left padding": ({"mask": LEFT_PADDED, "scale": 0.2}, 1),
    "past": ({"past": floats(2, 2, 2, 3, 8), "unidirectional": 1}, 2),
    "bias": ({"attention_bias": floats(1, 2, 5, 5), "mask": np.array([5, 3], np.int32)}, 2),
    "narrow values": ({"qkv_hidden_sizes": [20, 20, 8], "unidirectional": 1}, 1),
}


@pytest.mark.parametrize("name", PACKED_CASES)
def test_attention(name):
    case, outputs = PACKED_CASES[name]
    run(PACKED, {**PACKED_BASE, **case}, outputs)


MULTI = MICROSOFT, "MultiHeadAttention"
TOKENS = {name: floats(2, 5, 16, seed=seed) for seed, name in enumerate("qkv")}
PAST = {"past_key": floats(2, 2, 3, 8), "past_value": floats(2, 2, 3, 8, seed=1)}
MULTI_CASES = {
    "bias and mask": ({"bias": floats(48), "mask": LEFT_PADDED}, 3),
    "past": ({**PAST, "attention_bias": floats(2, 1, 5, 8), "unidirectional": 1}, 3),
    "heads": ({"k": floats(2, 2, 7, 8), "v": floats(2, 2, 7, 8, seed=1), "bias": floats(48)}, 1),
    "more keys": ({"k": floats(2, 7, 16), "v": floats(2, 7, 8), "unidirectional": 1}, 1),
    "fewer keys": ({"k": floats(2, 3, 16), "v": floats(2, 3, 8), "unidirectional": 1}, 1),
    "empty rows": ({"mask": LEFT_PADDED, "unidirectional": 1, "mask_filter_value": LOWEST}, 1),
    "empty rows, more keys": (
        {
            "q": floats(2, 3, 16),
            "mask": LEFT_PADDED,
            "unidirectional": 1,
            "mask_filter_value": LOWEST,
        },
        1,
    ),
}


@pytest.mark.parametrize("name", MULTI_CASES)
def test_multi_head_attention(name):
    case, outputs = MULTI_CASES[name]
    run(MULTI, {**TOKENS, "num_heads": 2, **case}, outputs)


def run_alone(identifier, case, outputs=1):
    operator, feeds = attention_node(identifier, case, outputs)
    return open_session(make_model(operator, feeds, opset=24)).run(None, feeds)


@pytest.mark.parametrize("together", ["qkv", "kv"])
def test_packed_inputs_equal_separate_ones(together):
    """onnxruntime has no CPU kernel for these layouts."""
    packed = np.stack([TOKENS[name].reshape(2, 5, 2, 8) for name in together], axis=3)
    base = {**TOKENS, "num_heads": 2, "bias": floats(48)}
    case = {**base, **dict.fromkeys(together), together[0]: packed}
    np.testing.assert_allclose(run_alone(MULTI, case)[0], run_alone(MULTI, base)[0], atol=1e-6)


STANDARD = "", "Attention"
HEADS = {"q": floats(2, 4, 5, 8), "k": floats(2, 2, 5, 8), "v": floats(2, 2, 5, 8, seed=1)}
STANDARD_CASES = {
    "past": ({**PAST, "is_causal": 1, "softcap": 2.0}, 3),
    "boolean mask": ({"mask": np.repeat(LEFT_PADDED[:, None, None] > 0, 5, 2), "scale": 0.5}, 1),
    "tokens": ({**TOKENS, "q_num_heads": 2, "kv_num_heads": 2, "mask": floats(5, 5)}, 1),
    "lengths": ({"lengths": np.array([5, 2])}, 1),
    "probabilities": ({**PAST, "mask": floats(5, 8), "qk_matmul_output_mode": 3}, 4),
}


@pytest.mark.parametrize("name", STANDARD_CASES)
def test_standard_attention(name):
    case, outputs = STANDARD_CASES[name]
    run(STANDARD, {**HEADS, **case}, outputs)


def test_standard_attention_on_each_device(device):
    run(STANDARD, {**HEADS, **PAST, "is_causal": 1}, 3, options=device)


@pytest.mark.parametrize(
    ("identifier", "case", "message"),
    [
        (PACKED, {**PACKED_BASE, "num_heads": 5}, "three parts of 5 heads"),
        (PACKED, {**PACKED_BASE, "bias": floats(47)}, r"bias has shape \[47\]"),
        (PACKED, {**PACKED_BASE, "attention_bias": floats(1, 3, 5, 5)}, "does not broadcast"),
        (MULTI, {**TOKENS, "num_heads": 2, "v": floats(2, 4, 16)}, "the value"),
        (MULTI, {**TOKENS, "num_heads": 2, "past_key": PAST["past_key"]}, "go together"),
        (STANDARD, {**HEADS, "q": floats(2, 3, 5, 8)}, "3 query heads cannot share 2"),
        (STANDARD, {**HEADS, "mask": floats(5, 6)}, "does not broadcast"),
        (STANDARD, TOKENS, "0 heads"),
    ],
)
def test_bad_input_is_named(identifier, case, message):
    with pytest.raises(wgpu_ep.InputError, match=message):
        run_alone(identifier, case)
