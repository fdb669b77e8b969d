"""Layer norm, RMS norm, GELU, rotary embedding and shared nodes, each with its near misses."""

import math

import numpy as np
import onnx_ir as ir
import pytest
from sketch import Sketch, families, floats, operators
from support import assert_matches, open_session, reference

from wgpu_ep.graph.rewrites import rewrite
from wgpu_ep.graph.rewrites.fused import unfuse

X = {"x": floats(2, 5, 8) * 3 + 1}


def layer_norm(g, x="x", axes=(-1,), variance_axes=None, power=2.0, twice=False):
    mean = g.mean(x, list(axes))
    centered = g.Sub(x, mean)
    variance = g.mean(g.Pow(centered, power), list(variance_axes or axes))
    normalized = g.Div(g.Sub(x, mean) if twice else centered, g.Sqrt(g.Add(variance, 1e-2)))
    return g.Add(g.Mul(normalized, floats(8)), floats(8, seed=1)), centered


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("form", [{}, {"axes": [2]}, {"axes": [1, -1]}, {"twice": True}], ids=str)
def test_layer_norm_is_one_dispatch(opset, form):
    g = Sketch(opset)
    layer_norm(g, **form)
    session = g.check(X)
    assert operators(session) == ["FusedNorm", "Mul", "Add"]
    assert families(session) == ["normalize"]


@pytest.mark.parametrize("form", [{"power": 4.0}, {"axes": [1]}], ids=str)
def test_another_power_or_axis_is_no_layer_norm(form):
    g = Sketch()
    layer_norm(g, **form)
    assert "normalize" not in families(g.check(X))


def test_mean_stays_outside_if_its_axes_differ_or_it_is_needed():
    g = Sketch()
    layer_norm(g, axes=[1], variance_axes=[2])
    assert "Sub" in operators(g.check(X))
    g = Sketch()
    assert "Sub" in operators(g.check(X, *layer_norm(g)))


RMS_FORMS = {
    "division": lambda g, x, root: g.Div(x, root),
    "torch script": lambda g, x, root: g.Mul(x, g.Div(1.0, root)),
    "dynamo": lambda g, x, root: g.Mul(g.Reciprocal(root), x),
}


@pytest.mark.parametrize("form", RMS_FORMS)
def test_rms_norm_is_one_dispatch(form):
    g = Sketch()
    square = g.Mul("x", "x") if form == "division" else g.Pow("x", 2.0)
    root = g.Sqrt(g.Add(g.mean(square, [-1]), 1e-2))
    g.Mul(floats(8), g.Cast(RMS_FORMS[form](g, "x", root), to=1))
    assert families(g.check(X)) == ["normalize"]


@pytest.mark.parametrize("miss", ["another input", "dropped axis", "twice the reciprocal"])
def test_near_rms_norm_stays(miss):
    g, feeds = Sketch(), {"x": floats(8, 8), "y": floats(8, 8, seed=1)}
    mean = g.mean(g.Pow("x", 2.0), [-1], keepdims=int(miss != "dropped axis"))
    factor = g.Div(2.0 if miss == "twice the reciprocal" else 1.0, g.Sqrt(g.Add(mean, 1e-2)))
    g.Mul("y" if miss == "another input" else "x", factor)
    assert "FusedNorm" not in operators(g.check(feeds))


def test_epsilon_that_a_feed_can_replace_is_no_constant():
    g, feeds = Sketch(), {**X, "epsilon": np.array(5, np.float32)}
    g.constants["epsilon"] = np.float32(1e-5)
    g.Div("x", g.Sqrt(g.Add(g.mean(g.Pow("x", 2.0), [-1]), "epsilon")))
    assert "FusedNorm" not in operators(g.check(feeds))


def erf_gate(g, root=2**0.5):
    return g.Add(g.Erf(g.Div("x", root)), 1.0)


def tanh_gate(g, cube=None, coefficient=0.044715):
    inner = g.Add("x", g.Mul(cube or g.Pow("x", 3.0), coefficient))
    return g.Add(1.0, g.Tanh(g.Mul(inner, math.sqrt(2 / math.pi))))


GELUS = {
    "half last": lambda g: g.Mul(g.Mul("x", erf_gate(g)), 0.5),
    "half first": lambda g: g.Mul(g.Mul("x", 0.5), erf_gate(g)),
    "half of the gate": lambda g: g.Mul("x", g.Mul(0.5, erf_gate(g))),
    "tanh": lambda g: g.Mul(g.Mul("x", 0.5), tanh_gate(g)),
    "tanh by products": lambda g: g.Mul(0.5, g.Mul("x", tanh_gate(g, g.Mul("x", g.Mul("x", "x"))))),
}
NEAR_GELUS = {
    "rounded root": lambda g: g.Mul(g.Mul("x", erf_gate(g, 1.414)), 0.5),
    "not a half": lambda g: g.Mul(g.Mul("x", erf_gate(g)), 0.501),
    "gates another value": lambda g: g.Mul(g.Mul(g.Neg("x"), erf_gate(g)), 0.5),
    "square": lambda g: g.Mul(g.Mul("x", 0.5), tanh_gate(g, g.Pow("x", 2.0))),
    "coefficient": lambda g: g.Mul(g.Mul("x", 0.5), tanh_gate(g, coefficient=0.045)),
}


@pytest.mark.parametrize("form", GELUS)
def test_gelu(form):
    g = Sketch()
    GELUS[form](g)
    assert operators(g.check(X)) == ["FusedGelu"]


@pytest.mark.parametrize("form", NEAR_GELUS)
def test_near_gelu_stays(form):
    g = Sketch()
    NEAR_GELUS[form](g)
    assert "FusedGelu" not in operators(g.check(X))


def rotary(g, cut=None, negated=1):
    cut = cut or g.Div(g.Shape("x", start=-1), [2])
    parts = [g.Slice("x", [0], cut, [2]), g.Slice("x", cut, [2**62], [2])]
    turned = g.Concat(g.Neg(parts[negated]), parts[1 - negated], axis=-1)
    g.Add(g.Mul("x", floats(5, 8)), g.Mul(turned, floats(5, 8, seed=1)))


def made_from(session):
    dispatches = session.program.latest.plan.dispatches
    return [[source.op_type for source in each.sources] for each in dispatches]


def test_rotary_embedding_is_one_dispatch():
    g = Sketch()
    rotary(g)
    assert made_from(g.check(X)) == [["FusedRotary"]]


@pytest.mark.parametrize("form", [{"cut": [3]}, {"negated": 0}], ids=str)
def test_near_rotary_embedding_is_lowered_node_by_node(form):
    g = Sketch()
    rotary(g, **form)
    assert not any("FusedRotary" in sources for sources in made_from(g.check(X)))


@pytest.mark.parametrize(("second", "count"), [("x", 1), ("y", 2)])
def test_only_equal_quantizers_are_shared(second, count):
    g, feeds = Sketch(), {**X, "y": floats(2, 5, 8)}
    g.Add(*(g.DequantizeLinear(*g.DynamicQuantizeLinear(x, results=3)) for x in ("x", second)))
    assert operators(g.check(feeds)).count("DynamicQuantizeLinear") == count


def branching():
    g = Sketch()
    norm = g.branch(lambda inner: layer_norm(inner)[0])
    g.If("first", then_branch=norm, else_branch=g.branch(GELUS["tanh"]))
    return g, {**X, "first": np.array(True)}


def test_branches_are_rewritten():
    g, feeds = branching()
    assert made_from(g.check(feeds))[0][0] == "FusedNorm"
    assert made_from(g.check({**feeds, "first": np.array(False)})) == [["FusedGelu"]]


def test_unfused_nodes_run_on_onnxruntime():
    g, feeds = branching()
    centered = layer_norm(g, g.nodes[-1].output[0])[1]
    # The shape keeps a node of the pattern in the graph, beside its restored copy.
    original = g.model(feeds, g.nodes[-1].output[0], g.Shape(centered))
    model = ir.from_proto(original)
    for position, each in enumerate(model.graph):
        each.name = str(position)
    rewrite(model)
    assert "FusedNorm" in [each.op_type for each in model.graph]
    for each in list(model.graph):
        unfuse(each)
    assert_matches(reference(ir.to_proto(model), feeds), reference(original, feeds), 0)


def test_fusion_off_leaves_the_graph():
    g = Sketch()
    layer_norm(g)
    assert len(operators(open_session(g.model(X), {"fusion": "off"}))) == len(g.nodes)
