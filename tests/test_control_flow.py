"""If, and model-local functions."""

import numpy as np
import pytest
from onnx import AttributeProto, helper
from sketch import Sketch, floats, operators
from support import assert_matches, make_model, open_session, reference

import wgpu_ep

X = floats(2, 4)


def nested():
    g = Sketch()
    doubled = g.Mul("x", 2.0)

    def by_length(b):
        long = b.Greater(b.Shape("x", end=1), 2)
        return b.If(
            long,
            then_branch=b.branch(lambda inner: inner.Relu(doubled)),
            else_branch=b.branch(lambda inner: inner.Neg(doubled)),
        )

    other = g.branch(lambda b: b.Concat("x", doubled, axis=0))
    g.Add(g.If("flag", then_branch=g.branch(by_length), else_branch=other), 1.0)
    return g


def test_each_branch_gets_one_plan():
    model = nested().model({"x": X, "flag": np.array([True])})
    session = open_session(model)
    for flag, rows in [(True, 2), (False, 2), (True, 3), (False, 3), (True, 2), (True, 4)]:
        feeds = {"x": floats(rows, 4), "flag": np.array([flag])}
        assert_matches(session.run(None, feeds), reference(model, feeds))
    assert session.program.plans_made == 3


def test_condition_must_be_one_value():
    feeds = {"x": X, "flag": np.array([True, False])}
    session = open_session(nested().model(feeds))
    with pytest.raises(wgpu_ep.InputError, match=r"If.*cond has shape \[2\]"):
        session.run(None, feeds)
    assert session.run(None, {**feeds, "flag": np.array([True])})[0].shape == X.shape


def with_an_unsupported_branch():
    g = Sketch()
    determinant = g.branch(
        lambda b: b.Det(b.Div("x", b.Sqrt(b.Add(b.mean(b.Pow("x", 2.0), [1]), 1.0))))
    )
    g.If("flag", then_branch=determinant, else_branch=g.branch(lambda b: b.Relu("x")))
    feeds = {"x": floats(3, 3), "flag": np.array(True)}
    return g.model(feeds), feeds


def test_unsupported_node_in_a_branch_is_refused_at_load():
    with pytest.raises(wgpu_ep.UnsupportedError, match="If with Det"):
        open_session(with_an_unsupported_branch()[0])


def test_rewritten_branch_can_fall_back_to_the_cpu():
    model, feeds = with_an_unsupported_branch()
    with pytest.warns(wgpu_ep.FallbackWarning, match="Det"):
        session = wgpu_ep.InferenceSession(model)
    assert_matches(session.run(None, feeds), reference(model, feeds))


def test_condition_computed_on_the_gpu_needs_the_cpu():
    g, feeds = Sketch(), {"x": X}
    relu, negation = g.branch(lambda b: b.Relu("x")), g.branch(lambda b: b.Neg("x"))
    g.If(g.Greater(g.ReduceSum("x"), 0.0), then_branch=relu, else_branch=negation)
    model = g.model(feeds)
    with pytest.raises(wgpu_ep.UnsupportedError, match="If"):
        open_session(model).run(None, feeds)
    with pytest.warns(wgpu_ep.FallbackWarning, match="If"):
        assert_matches(wgpu_ep.InferenceSession(model).run(None, feeds), reference(model, feeds))


def with_functions(**functions):
    call = helper.make_node("Outer", ["x"], ["y"], domain="local", slope=0.25)
    model = make_model(call, {"x": X})
    model.opset_import.append(helper.make_opsetid("local", 1))
    model.functions.extend(
        helper.make_function("local", name, ["a"], ["b"], nodes, model.opset_import, ["slope"])
        for name, nodes in functions.items()
    )
    return model


def passing_slope(op_type, source, result, name, **keywords):
    node = helper.make_node(op_type, [source], [result], **keywords)
    node.attribute.add(name=name, ref_attr_name="slope", type=AttributeProto.FLOAT)
    return node


@pytest.mark.parametrize("fusion", ["on", "off"])
def test_functions_are_inlined(fusion):
    model = with_functions(
        Inner=[passing_slope("LeakyRelu", "a", "b", "alpha")],
        Outer=[
            passing_slope("Inner", "a", "once", "slope", domain="local"),
            passing_slope("Inner", "once", "b", "slope", domain="local"),
        ],
    )
    session = open_session(model, {"fusion": fusion})
    assert operators(session) == ["LeakyRelu", "LeakyRelu"]
    assert_matches(session.run(None, {"x": X}), [np.maximum(X, X / 16)])


def test_recursive_function_is_an_error():
    model = with_functions(Outer=[passing_slope("Outer", "a", "b", "slope", domain="local")])
    with pytest.raises(wgpu_ep.ModelError, match="Cyclic dependency"):
        open_session(model)
