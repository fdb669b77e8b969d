"""Attention as exporters spell it. Each form must run as one attend, for any mask."""

import numpy as np
import pytest
from sketch import Sketch, families, floats, operators
from support import assert_matches, node, reference

LOWEST = float(np.finfo(np.float32).min)


def make_feeds(length=10):
    """The rows of the mask are padded on the right, on the left, in the middle and throughout."""
    position = np.arange(length)
    mask = np.stack([position < 6, position >= 3, position % 3 > 0, position < 0]).astype(np.int64)
    tensors = {name: floats(4, length, 16, seed=seed) for seed, name in enumerate("qkv")}
    return {**tensors, "mask": mask}


def heads(g, x, perm=(0, 2, 1, 3), count=2):
    return g.Transpose(g.Reshape(x, [0, 0, count, 16 // count]), perm=perm)


def key_mask(g):
    return g.Reshape("mask", [0, 1, 1, -1])


def additive(g, fill=LOWEST):
    return g.Mul(g.Sub(1.0, g.Cast(key_mask(g), to=1)), fill)


def causal(g):
    position = g.Range(0, g.Gather(g.Shape("mask"), 1), 1)
    visible = g.LessOrEqual(position, g.Unsqueeze(position, [1]))
    return g.And(visible, g.Cast(key_mask(g), to=9))


def scores(g):
    return g.MatMul(heads(g, "q"), heads(g, "k", (0, 2, 3, 1)))


def weigh(g, probabilities, value=None):
    context = g.MatMul(probabilities, value or heads(g, "v"))
    return g.Reshape(g.Transpose(context, perm=[0, 2, 1, 3]), [0, 0, 16])


def without_nan(g, probabilities, fill=0.0):
    return g.Where(g.IsNaN(probabilities), fill, probabilities)


def eager(g):
    return weigh(g, g.Softmax(g.Add(g.Div(scores(g), 8**0.5), additive(g)), axis=3))


def masked_fill(g):
    product = g.MatMul(g.Div(heads(g, "q"), 8**0.5), heads(g, "k", (0, 2, 3, 1)))
    hidden = g.Expand(g.Equal(key_mask(g), 0), g.Shape(product))
    return weigh(g, g.Softmax(g.Where(hidden, LOWEST, product)))


def sdpa(g, key=None, value=None, count=2, guard=without_nan):
    query = heads(g, "q", count=count)
    factor = g.Sqrt(g.Div(1.0, g.Sqrt(g.Cast(g.Shape(query, start=-1), to=1))))
    key = key or heads(g, "k", (0, 2, 3, 1))
    product = g.MatMul(g.Mul(query, factor), g.Mul(factor, key))
    probabilities = g.Softmax(g.Add(product, g.Where(causal(g), 0.0, -np.inf)))
    return weigh(g, guard(g, probabilities), value)


def dynamo(g):
    key = heads(g, "k")
    batch, length = g.Shape(key, end=2), g.Shape(key, start=2, end=3)
    flipped = g.Transpose(g.Reshape(key, g.Concat([-1], length, [8], axis=0)), perm=[0, 2, 1])
    return sdpa(g, g.Reshape(flipped, g.Concat(batch, [8], length, axis=0)))


def repeated(g, x, axis=2):
    """Two of the four heads of x, each twice: next to each other, or in two rounds."""
    two = g.Slice(heads(g, g.Neg(x), count=4), [0], [2], [1])
    wide = g.Expand(g.Unsqueeze(two, [axis]), [1, 2, 2, 1, 1])
    return g.Reshape(wide, g.Shape(heads(g, x, count=4)))


def grouped(g, key_axis=2, value_axis=2):
    key = g.Transpose(repeated(g, "k", key_axis), perm=[0, 1, 3, 2])
    return sdpa(g, key, repeated(g, "v", value_axis), count=4)


def capped(g):
    soft = g.Mul(g.Tanh(g.Div(scores(g), 5.0)), 5.0)
    masked = g.Max(g.Add(additive(g), g.Where(causal(g), soft, LOWEST)), LOWEST)
    return weigh(g, g.Cast(g.Softmax(g.Cast(masked, to=1)), to=1))


def optimized(g):
    product = g.FusedMatMul(heads(g, "q"), heads(g, "k"), alpha=0.25, transB=1)
    return weigh(g, g.Softmax(g.Add(product, additive(g, -30.0))))


def one_head(g):
    return g.MatMul(g.Softmax(g.MatMul("q", g.Transpose("k", perm=[0, 2, 1]))), "v")


def unguarded(g):
    return sdpa(g, guard=lambda g, probabilities: probabilities)


FORMS = eager, masked_fill, sdpa, dynamo, grouped, capped, optimized, one_head, unguarded


def attend_step(session):
    steps = [each.step for each in session.program.latest.plan.dispatches]
    (step,) = (each for each in steps if each.kernel.startswith("attend "))
    return step


@pytest.mark.parametrize("form", FORMS)
def test_attention_is_one_kernel_for_any_mask_and_length(form):
    g, longer = Sketch(), make_feeds(13)
    form(g)
    session = g.check(make_feeds())
    assert set(families(session)) <= {"attend", "map"}
    assert attend_step(session).group_size == (2 if form is grouped else 1)
    assert_matches(session.run(None, longer), reference(g.model(longer), longer))
    assert session.program.plans_made == 1


def test_on_each_device(device):
    g = Sketch()
    grouped(g)
    assert attend_step(g.check(make_feeds(), options=device)).group_size == 2


@pytest.mark.parametrize("form", [sdpa, unguarded])
def test_nan_in_a_score_is_zeroed_only_where_the_graph_says_so(form):
    g, feeds = Sketch(), make_feeds()
    feeds["q"][0, 4, 0] = np.nan
    form(g)
    (out,) = g.check(feeds).run(None, feeds)
    assert np.isnan(out[0, 4, 0]) == (form is unguarded)


def test_keys_are_read_where_they_lie():
    g = Sketch()
    dynamo(g)
    g.nodes.insert(0, node("Neg", ["raw"], ["k"]))
    feeds = make_feeds()
    feeds["raw"] = feeds.pop("k")
    dispatches = g.check(feeds).program.latest.plan.dispatches
    assert "Reshape" not in [source.op_type for each in dispatches for source in each.sources]


@pytest.mark.parametrize("axes", [(1, 1), (2, 1)])
def test_heads_repeated_in_rounds_are_not_groups(axes):
    g = Sketch()
    grouped(g, *axes)
    assert attend_step(g.check(make_feeds())).group_size == 1


def wanted_probabilities(g):
    probabilities = g.Softmax(scores(g))
    return weigh(g, probabilities), probabilities


NEAR_MISSES = {
    "probabilities are an output": wanted_probabilities,
    "softmax over the queries": lambda g: [weigh(g, g.Softmax(scores(g), axis=2))],
    "NaN becomes one": lambda g: [sdpa(g, guard=lambda g, p: without_nan(g, p, 1.0))],
    "scores are subtracted": lambda g: [weigh(g, g.Softmax(g.Sub(1.0, scores(g))))],
    "scores are rounded": lambda g: [
        weigh(g, g.Softmax(g.Cast(g.Cast(g.Add(scores(g), 1e5), to=10), to=1)))
    ],
    "the mask adds an axis": lambda g: [
        g.MatMul(g.Softmax(g.Add(scores(g), floats(3, 1, 1, 1, 10))), heads(g, "v"))
    ],
}


@pytest.mark.parametrize("miss", NEAR_MISSES)
def test_near_attention_stays_apart(miss):
    g = Sketch()
    assert "attend" not in families(g.check(make_feeds(), *NEAR_MISSES[miss](g)))


def test_softmax_of_opset_11_covers_all_axes_from_the_second():
    g = Sketch(11)
    weigh(g, g.Softmax(scores(g)))
    assert "attend" not in families(g.check(make_feeds()))


def test_query_scaled_by_a_vector_is_not_folded_into_the_score():
    g = Sketch()
    product = g.MatMul(g.Mul(heads(g, "q"), floats(8)), heads(g, "k", (0, 2, 3, 1)))
    weigh(g, g.Softmax(product))
    session = g.check(make_feeds())
    assert "FusedAttention" in operators(session)
    assert families(session) == ["map", "attend"]
