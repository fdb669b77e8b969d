"""DynamicQuantizeLinear is bit-exact."""

import numpy as np
import pytest
from support import DEVICES, kernels, make_model, node, open_session, reference

QUANTIZE = node("DynamicQuantizeLinear", ["x"], ["y", "scale", "zero_point"])


def assert_exact(options, tensors):
    model = make_model(QUANTIZE, {"x": tensors[0]})
    session = open_session(model, options)
    for x in tensors:
        for ours, theirs in zip(
            session.run(None, {"x": x}), reference(model, {"x": x}), strict=True
        ):
            np.testing.assert_array_equal(ours, theirs, strict=True)
    assert "quantize" in kernels(session)


def near_ties(random):
    """A range, and every value within two ulp of each of its rounding ties."""
    low, high = (np.float32(10 ** random.uniform(-3, 3) * sign) for sign in (-1, 1))
    scale = (high - low) / np.float32(255)
    ties = ((np.arange(-256, 256) + 0.5) * scale).astype(np.float32)
    nearby = (ties.view(np.int32)[:, None] + np.arange(-2, 3, dtype=np.int32)).view(np.float32)
    return np.concatenate([[low, high], nearby[(nearby > low) & (nearby < high)]]), scale


def test_near_ties(device):
    random = np.random.default_rng(0)
    cases = [near_ties(random) for _ in range(100)]
    # The shader's first estimate is a product with the reciprocal, on any device. It must be wrong
    # often here, or this would not test the correction.
    wrong = sum((np.rint(x * (1 / scale)) != np.rint(x / scale)).sum() for x, scale in cases)
    assert wrong > 1000
    assert_exact(device, [x for x, _ in cases])


def test_exact_ties_and_one_sided_ranges(device):
    cases = [[-127, 128, 0.5], [-253, 257], [0, 0, -0.0], [3, 5], [-3, -5], [1e-20], [-1e30, 1e30]]
    assert_exact(device, [np.array(case, np.float32) for case in cases])


def test_ragged_sizes_ignore_what_lies_past_the_end(device):
    random = np.random.default_rng(1)
    # Large values first: they stay in the recycled buffer beyond each later, shorter tensor.
    sizes = (9001, 4097, 4096, 1023, 5, 1, 0)
    assert_exact(
        device, [(size * random.standard_normal(size)).astype(np.float32) for size in sizes]
    )


@pytest.mark.parametrize("name", ["wgpu", "core"])
def test_producer_publishes_the_range(name):
    x = np.random.default_rng(2).standard_normal((7, 333)).astype(np.float32)
    model = make_model([node("Add", ["a", "a"], ["x"]), QUANTIZE], {"a": x})
    session = open_session(model, DEVICES[name])
    for ours, theirs in zip(session.run(None, {"a": x}), reference(model, {"a": x}), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert kernels(session) == ["map", "quantize"]
