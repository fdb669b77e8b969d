"""The rules that merge passes, each beside the cases that it must leave alone."""

import numpy as np
import pytest
from sketch import Sketch, families, floats
from support import DEVICES

import wgpu_ep

X = {"x": floats(6, 64)}
WEIGHT = floats(64, 64) / 8


def costly(g, x):
    return g.Erf(g.Tanh(g.Add(g.Mul(g.Add(g.Mul(x, x), 1.0), 0.1), 0.2)))


def product(g):
    return g.MatMul("x", WEIGHT)


def norm(g, x, **keywords):
    return g.LayerNormalization(x, floats(64), **keywords)


def quantized(g, x):
    return g.DynamicQuantizeLinear(x, results=3)[1]


def with_reader(value, *readers):
    return [*(read(value) for read in readers), value]


def statistics_read_first(g):
    out, mean = norm(g, "x", results=2)
    return [g.Softmax(mean, axis=0), g.Relu(out)]


# Each writes a graph and gives its outputs, and is listed with the dispatches that remain.
CASES = {
    "maps join": (lambda g: [g.Neg(costly(g, "x"))], "map"),
    "a cheap map is recomputed": (lambda g: [g.Add(g.Neg("x"), floats(2, 1, 1))], "map"),
    "a costly one is not": (lambda g: [g.Add(costly(g, "x"), floats(2, 1, 1))], "map map"),
    "unless it is only reordered": (lambda g: [g.Neg(g.Transpose(costly(g, "x")))], "map"),
    "an output is written": (lambda g: with_reader(g.Neg("x"), g.Relu), "map map"),
    "two readers": (lambda g: with_reader(g.Neg("x"), g.Relu, g.Abs)[:2], "map map map"),
    "an unread map is dropped": (lambda g: [g.Shape(g.Neg("x")), g.Relu("x")], "map"),
    "epilogue": (lambda g: [costly(g, g.Add(product(g), "x"))], "matmul"),
    "no epilogue for an output": (lambda g: with_reader(product(g), g.Relu), "matmul map"),
    "no transposed epilogue": (lambda g: [g.Relu(g.Transpose(product(g)))], "matmul map"),
    "no epilogue on a part": (lambda g: [g.Relu(g.Slice(product(g), [0], [2]))], "matmul map"),
    "no epilogue of bytes": (lambda g: [g.Cast(g.Abs(product(g)), to=2)], "matmul map"),
    "no epilogue beside statistics": (statistics_read_first, "normalize softmax map"),
    "prologue": (lambda g: [norm(g, costly(g, "x"))], "normalize"),
    "no prologue for a bound input": (
        lambda g: [quantized(g, g.Neg("x"))],
        "map quantize",
    ),
    "range from a product": (lambda g: [quantized(g, product(g))], "matmul quantize"),
    "no range of a part": (
        lambda g: [quantized(g, g.Slice(product(g), [0], [2]))],
        "matmul find_range quantize",
    ),
    "no range from an input": (lambda g: [quantized(g, "x")], "find_range quantize"),
}


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    write, dispatches = CASES[name]
    g = Sketch()
    assert families(g.check(X, *write(g))) == dispatches.split()


def test_fusion_off_keeps_a_dispatch_for_each_node():
    g = Sketch()
    g.Relu(g.Neg(product(g)))
    assert families(g.check(X, options={"fusion": "off"})) == ["matmul", "map", "map"]


def test_merging_stops_at_the_binding_limit():
    g, feeds = Sketch(), {f"x{seed}": floats(4, seed=seed) for seed in range(12)}
    total, *rest = feeds
    for name in rest:
        total = g.Add(total, name)
    assert families(g.check(feeds, options=DEVICES["core"])) == ["map", "map"]


def test_merging_stops_before_a_shader_grows_slow_to_compile():
    g, value = Sketch(), "x"
    for _ in range(300):
        value = g.Add(value, 1.0)
    assert 1 < len(families(g.check(X))) < 5


def test_index_check_survives_merging_and_stays_in_its_tensor():
    g = Sketch()
    picked = g.Gather(floats(4), g.Cast(g.Slice("x", [0], [2]), to=6))
    g.Concat(picked, "x", axis=0)
    session = g.check({"x": np.array([1, 2, 50, 60], np.float32)})
    with pytest.raises(wgpu_ep.InputError, match="Gather"):
        session.run(None, {"x": np.array([1, 9, 50, 60], np.float32)})
