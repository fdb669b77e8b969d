"""QAttention against onnxruntime, and its projection against exact integers."""

import itertools

import numpy as np
import pytest
from support import (
    DEVICES,
    assert_matches,
    assert_projects_on,
    kernels,
    make_model,
    node,
    open_session,
    reference,
)

import wgpu_ep
from wgpu_ep.parity.corrections import reference_saturates

INPUTS = [
    "input",
    "weight",
    "bias",
    "input_scale",
    "weight_scale",
    "mask",
    "input_zero",
    "weight_zero",
    "past",
]
WEIGHTS = ("weight", "bias", "weight_scale", "weight_zero")
LOWEST = float(np.finfo(np.float32).min)


def make_values(
    seed=0,
    batch=2,
    length=19,
    width=24,
    heads=2,
    head_size=8,
    past=None,
    signed=True,
    per_column=True,
):
    random = np.random.default_rng(seed)
    columns = 3 * heads * head_size
    each = (columns,) if per_column else ()
    reach = 64 if signed and reference_saturates() else 128
    middle, dtype = (0, np.int8) if signed else (128, np.uint8)
    values = {
        "input": random.integers(0, 256, (batch, length, width), np.uint8),
        "weight": random.integers(middle - reach, middle + reach, (width, columns), dtype),
        "bias": random.standard_normal(columns, np.float32),
        "input_scale": np.array(0.01, np.float32),
        "weight_scale": np.asarray(random.uniform(0.005, 0.015, each) / width**0.5, np.float32),
        "input_zero": np.array(121, np.uint8),
        "weight_zero": np.asarray(random.integers(middle - 9, middle + 9, each), dtype),
    }
    if past is not None:
        values["past"] = random.standard_normal((2, batch, heads, past, head_size), np.float32)
    return values


def build(values, heads=2, present=False, constant=WEIGHTS, **attributes):
    names = [name if name in values else "" for name in INPUTS]
    outputs = ["output", "present"] if present or "past" in values else ["output"]
    feeds = {name: value for name, value in values.items() if name not in constant}
    constants = {name: value for name, value in values.items() if name in constant}
    attention = node("QAttention", names, outputs, name="attention", num_heads=heads, **attributes)
    return make_model(attention, feeds, constants), feeds


def verify(options, values, **arguments):
    model, feeds = build(values, **arguments)
    session = open_session(model, options)
    assert_matches(session.run(None, feeds), reference(model, feeds))
    assert_projects_on(session, options)
    return session


@pytest.mark.parametrize("weight_zero", [True, False])
@pytest.mark.parametrize("input_zero", [True, False])
@pytest.mark.parametrize("mask", [True, False])
@pytest.mark.parametrize("state", ["plain", "present", "past"])
def test_variants(device, state, mask, input_zero, weight_zero):
    values = make_values(past=6 if state == "past" else None)
    if mask:
        values["mask"] = np.array([19, 7], np.int32)
    for name, given in (("input_zero", input_zero), ("weight_zero", weight_zero)):
        if not given:
            del values[name]
    verify(device, values, present=state != "plain")


def masks(batch, length, keys):
    random = np.random.default_rng(1)
    ends, starts = [keys + 5, 9][:batch], [-2, 0][:batch]
    keep = random.integers(-1, 3, (batch, length, keys))
    keep[..., 0] = 1
    forms = {
        "ends": ends,
        "ends-and-starts": ends + starts,
        "packed": ends + [3] * (2 * batch + 2),
        "keys": keep[:, 0],
        "one-each": np.zeros((batch, 1)),
        "one": np.zeros((1, 1)),
        "full": keep,
    }
    return {name: np.asarray(mask, np.int32) for name, mask in forms.items()}


@pytest.mark.parametrize("name", ["wgpu", "core"])
@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("form", masks(2, 19, 25))
def test_mask_forms(name, form, unidirectional):
    values = make_values(past=6) | {"mask": masks(2, 19, 25)[form]}
    verify(DEVICES[name], values, unidirectional=unidirectional)


def test_mask_with_starts():
    verify(DEVICES["core"], make_values() | {"mask": np.array([15, 19, 4, 18], np.int32)})


@pytest.mark.parametrize("name", ["wgpu", "core"])
@pytest.mark.parametrize("length", [3, 19])
@pytest.mark.parametrize("fill", [-2.0, -1e9, LOWEST, -np.inf])
def test_fill_on_a_fully_masked_sequence(name, length, fill):
    values = make_values(length=length) | {"mask": np.array([0, 2], np.int32)}
    for unidirectional in (0, 1):
        verify(DEVICES[name], values, mask_filter_value=fill, unidirectional=unidirectional)


def test_default_fill_on_a_fully_masked_sequence_rounds_scores():
    model, feeds = build(make_values() | {"mask": np.array([0, 0], np.int32)}, present=True)
    output, present = open_session(model, DEVICES["core"]).run(None, feeds)
    # Adding -10000 rounds each score to a step of 2^-10, and a rounding may fall either way.
    assert np.abs(output - reference(model, feeds)[0]).max() <= 1e-3 * np.ptp(present[1])


@pytest.mark.parametrize("attributes", [{"scale": 0.05}, {"scale": -0.3}, {"unidirectional": 2}])
def test_attributes(attributes):
    verify(DEVICES["core"], make_values(), **attributes)


@pytest.mark.parametrize(
    ("signed", "per_column", "fed"), list(itertools.product([True, False], repeat=3))
)
def test_weight_forms(signed, per_column, fed):
    values = make_values(signed=signed, per_column=per_column)
    verify(DEVICES["core"], values, constant=() if fed else WEIGHTS)


@pytest.mark.parametrize("name", ["wgpu", "core"])
@pytest.mark.parametrize("head_size", [1, 7, 32, 64, 80, 300])
def test_head_sizes(name, head_size):
    for length in (2, 40):
        values = make_values(length=length, head_size=head_size, past=70)
        verify(DEVICES[name], values, unidirectional=1)


@pytest.mark.parametrize(
    ("length", "batch", "head_size", "kernel"),
    [
        (1, 1, 64, "attend direct 1x64 split"),
        (5, 3, 128, "attend direct 4x128 split"),
        (1, 1, 576, "attend direct 1x128 split"),
        (1, 130, 64, "attend direct 1x64"),
        (20, 1, 576, "attend staged 16x32"),
        (20, 130, 64, "attend staged 32x32"),
        (40, 130, 32, "attend staged 64x32"),
    ],
)
def test_hardware_attend_tiles(length, batch, head_size, kernel):
    values = make_values(batch=batch, length=length, head_size=head_size, past=300 // batch)
    options = DEVICES["dawn"] | {"tiles": "hardware"}
    assert kernel in kernels(verify(options, values, unidirectional=1))


def test_random_shapes_on_one_session(device):
    random = np.random.default_rng(2)
    model, _ = build(make_values(past=1) | {"mask": np.ones((2, 20), np.int32)}, unidirectional=1)
    session = open_session(model, device)
    for seed in range(12):
        batch, length, past = random.integers((1, 1, 0), (4, 50, 70)).tolist()
        values = make_values(seed, batch, length, past=past)
        values["mask"] = random.integers(0, 2, (batch, past + length), np.int32)
        values["mask"][:, 0] = 1
        feeds = {name: value for name, value in values.items() if name not in WEIGHTS}
        assert_matches(session.run(None, feeds), reference(model, feeds))


def test_projection_is_exact_at_the_extremes(device):
    values = make_values(width=4096, signed=False, per_column=False)
    values["input"][0], values["weight"][:, ::2] = 255, 255
    values |= {"bias": values["bias"] * 0, "input_scale": np.array(1, np.float32)}
    values["weight_scale"] = np.array(2.0**-28, np.float32)
    del values["input_zero"], values["weight_zero"]
    _model, feeds = build(values, present=True)
    _, present = verify(device, values, present=True).run(None, feeds)
    sums = values["input"].astype(np.int64) @ values["weight"].astype(np.int64)
    keys_and_values = sums.reshape(2, 19, 3, 2, 8).transpose(2, 0, 3, 1, 4)[1:]
    np.testing.assert_array_equal(present * 2.0**28, keys_and_values.astype(np.float32))


def test_float16_bias_and_scales():
    values = make_values()
    halves = {k: v.astype(np.float16) if v.dtype == np.float32 else v for k, v in values.items()}
    widened = {k: v.astype(values[k].dtype) for k, v in halves.items()}
    model, feeds = build(halves)
    (output,) = open_session(model).run(None, feeds)
    assert output.dtype == np.float16
    np.testing.assert_allclose(output, reference(*build(widened))[0], rtol=2.0**-10, atol=1e-6)


@pytest.mark.parametrize(("batch", "length"), [(0, 3), (2, 0)])
def test_empty_input(batch, length):
    values = make_values(batch=batch, length=length, past=4)
    model, feeds = build(values)
    output, present = open_session(model).run(None, feeds)
    assert (output.shape, present.shape) == ((batch, length, 16), (2, batch, 2, 4 + length, 8))
    np.testing.assert_array_equal(present[..., :4, :], values["past"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": np.array([-1, 3], np.int32)}, "negative end"),
        ({"mask": np.ones((1, 19), np.int32)}, r"mask_index has shape \[1, 19\]"),
        ({"mask": np.ones((2, 1, 19, 19), np.int32)}, "mask_index has shape"),
        ({"mask": np.ones(2, np.int64)}, "mask_index is int64"),
        ({"input": np.ones((2, 19, 24), np.int8)}, "input is int8"),
        ({"input": np.ones((2, 19, 23), np.uint8)}, "cannot be multiplied"),
        ({"weight_scale": np.ones(5, np.float32)}, "weight_scale has 5 values"),
        ({"bias": np.ones(5, np.float32)}, r"bias has shape \[5\]"),
        ({"past": np.ones((2, 2, 3, 4, 8), np.float32)}, "past has shape"),
    ],
)
def test_bad_inputs_name_the_node(change, message):
    model, feeds = build(make_values() | change)
    with pytest.raises(wgpu_ep.WgpuEpError, match=f"'attention'.*{message}"):
        open_session(model).run(None, feeds)


@pytest.mark.parametrize("attribute", ["do_rotary", "past_present_share_buffer"])
def test_attributes_that_onnxruntime_ignores_are_refused(attribute):
    with pytest.raises(wgpu_ep.UnsupportedError, match=f"{attribute}=1"):
        open_session(build(make_values(), **{attribute: 1})[0])
