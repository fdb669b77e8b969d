"""Reductions, softmax, pooling and normalization."""

import numpy as np
import pytest
from families import Case, Computed, Fixed, normal, on, whole
from support import DEVICES, assert_matches, kernels, make_model, node, open_session, reference

import wgpu_ep


def cube(n):
    return [normal(3, n, 37)]


def image(n):
    return [normal(2, 4, n, n + 2)]


def with_vectors(count, size=4):
    return lambda n: [*image(n), *(Fixed(abs(normal(size, seed=k))) for k in range(count))]


def reduce(name, inputs, opset=17, outputs=1, bound=1e-5, **attributes):
    return Case(name, inputs, attributes, opset, outputs, "reduce", bound)


def with_ties(n):
    return [whole(0, 4, 3, n, 37, dtype=np.float32)]


FOLDS = [
    reduce("ReduceMean", cube, axes=[-1]),
    reduce("ReduceMax", cube, axes=[2, 0], keepdims=0),
    reduce("ReduceSum", lambda n: [Computed(whole(-(2**24), 2**24, n, 50)), Fixed([1])]),
    reduce("ArgMax", with_ties, axis=2),
    Case("CumSum", lambda n: [*cube(n), Fixed(1)], {"reverse": 1, "exclusive": 1}, kernel="scan"),
    Case("Softmax", cube, kernel="softmax"),
    Case("LogSoftmax", cube, {"axis": 1}, kernel="softmax"),
    reduce("MaxPool", image, outputs=2, kernel_shape=[3, 2], pads=[1, 0, 1, 1], storage_order=1),
]
CASES = [
    *(
        reduce(f"Reduce{name}", cube, axes=[1])
        for name in ("L1", "L2", "LogSumExp", "Min", "Prod", "SumSquare")
    ),
    reduce("ReduceLogSum", lambda n: [abs(normal(n, 9))]),
    reduce("ReduceSum", cube, 11, axes=[0]),
    reduce("ReduceMean", lambda n: [normal(n, 99, dtype=np.float16), Fixed([1])], 18, bound=1e-3),
    reduce("ReduceMean", lambda n: [Computed(whole(-99, 9, n, 5, dtype=np.int32))], axes=[0]),
    reduce("ReduceMin", lambda n: [whole(-128, 127, n, 5, dtype=np.int8)], axes=[0]),
    reduce("ReduceMax", lambda n: [Computed(whole(0, 9, n, 5) > 7), Fixed([1])], 20),
    reduce("ArgMin", with_ties, axis=1, keepdims=0, select_last_index=1),
    reduce("TopK", lambda n: [*with_ties(n), Fixed([4])], outputs=2, axis=1),
    reduce("TopK", lambda n: [*cube(n), Fixed([2])], outputs=2, largest=0),
    reduce("Hardmax", with_ties, 11),
    Case("ReduceSum", lambda n: [whole(2**40, 2**50, n, 5), Fixed([0])], kernel=None),
    Case("ReduceMean", lambda n: [whole(-99, 9, n, 5), Fixed([0])], kernel=None),
    Case("CumSum", lambda n: [whole(0, 2, 3, n), Fixed(1)], {"exclusive": 1}, kernel=None),
    Case("CumSum", lambda n: [Computed(whole(-9, 9, n, 3)), Fixed(0)], kernel="scan"),
    Case("Softmax", cube, opset=11, kernel="softmax"),
    Case("Softmax", lambda n: [normal(n, 9, dtype=np.float16)], kernel="softmax", bound=1e-3),
    reduce("MaxPool", image, kernel_shape=[2, 2], strides=[2, 3], ceil_mode=1),
    reduce("AveragePool", image, 19, kernel_shape=[2, 3], pads=[1, 2, 0, 1], dilations=[2, 1]),
    reduce("AveragePool", image, kernel_shape=[3, 2], auto_pad="SAME_LOWER", count_include_pad=1),
    reduce("LpPool", image, kernel_shape=[2, 2], p=3),
    reduce("GlobalAveragePool", image),
    reduce("LRN", image, size=3, alpha=0.1),
    reduce("LpNormalization", cube, axis=1, p=1),
    reduce("InstanceNormalization", with_vectors(2)),
    reduce("GroupNormalization", with_vectors(2), 21, num_groups=2),
    reduce("MeanVarianceNormalization", image),
    Case("BatchNormalization", with_vectors(4)),
    reduce("SoftmaxCrossEntropyLoss", lambda n: [*cube(n), whole(0, n, 3, 37)], ignore_index=2),
    Case("RMSNormalization", lambda n: [*cube(n), normal(37)], opset=23, kernel="normalize"),
    Case("SimplifiedLayerNormalization", lambda n: [*cube(n), normal(37)], kernel="normalize"),
    Case(
        "SkipSimplifiedLayerNormalization",
        lambda n: [*cube(n), normal(1, n, 37), normal(37), normal(37, seed=1)],
        kernel="normalize",
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_onnxruntime(case):
    case.check()


@pytest.mark.parametrize("case", FOLDS, ids=str)
@pytest.mark.parametrize("name", ["wgpu", "core", "matrix"])
def test_each_kernel_on_each_runtime(case, name):
    case.check(DEVICES[name])


@pytest.mark.parametrize("positions", [False, True])
@pytest.mark.parametrize("place", [np.asarray, Computed])
def test_embed_layer_normalization(positions, place):
    def inputs(n):
        ids, segments, mask = (whole(0, most, 2, n, dtype=np.int32) for most in (30, 2, 2))
        tables = [Fixed(normal(*shape, 16, seed=1)) for shape in ([30], [12], [2], [], [])]
        order = [whole(0, 12, 1, n, dtype=np.int32)] if positions else []
        return place(ids), segments, *tables, place(mask), *order

    Case("EmbedLayerNormalization", inputs, outputs=3, kernel="normalize").check()


@pytest.mark.parametrize("name", ["wgpu", "core"])
def test_long_rows_are_folded_in_stages(name):
    x = abs(normal(2, 70_001))
    exact = x.astype(np.float64)
    for case, expected in (
        (on("ReduceSum", x, Fixed([1]), keepdims=0), np.float32(exact.sum(1))),
        (on("CumSum", x, Fixed(1)), np.float32(exact.cumsum(1))),
        (on("ArgMax", x, axis=1, keepdims=0), x.argmax(1)),
        (on("Softmax", x), np.float32(np.exp(exact) / np.exp(exact).sum(1, keepdims=True))),
    ):
        assert_matches(case.run(options=DEVICES[name]), [expected])


@pytest.mark.parametrize("name", ["wgpu", "core"])
def test_nan_and_infinity(name):
    inf, nan = np.inf, np.nan
    x = np.float32([[-inf, -inf, -inf], [0, -inf, 0], [1, nan, 2], [1, inf, 2]])
    for case, expected in (
        (on("Softmax", x), [[nan] * 3, [0.5, 0, 0.5], [nan] * 3, [nan] * 3]),
        (on("ReduceMax", x, Fixed([1]), keepdims=0), [-inf, 0, nan, inf]),
        (on("ReduceLogSumExp", x, Fixed([1]), keepdims=0), [-inf, np.log(2), nan, inf]),
    ):
        assert_matches(case.run(options=DEVICES[name]), [np.float32(expected)])
    assert on("ArgMax", x, axis=1, keepdims=0).run()[0].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(("axis", "fuses"), [(1, True), (0, False)])
def test_a_written_out_log_softmax_fuses_only_over_one_axis(axis, fuses):
    nodes = [
        node("ReduceMax", ["x"], ["peak"], axes=[1]),
        node("Sub", ["x", "peak"], ["shifted"]),
        node("Exp", ["shifted"], ["weights"]),
        node("ReduceSum", ["weights"], ["total"], axes=[axis]),
        node("Log", ["total"], ["log"]),
        node("Sub", ["shifted", "log"]),
    ]
    feeds = {"x": normal(4, 6)}
    model = make_model(nodes, feeds, opset=11)
    session = open_session(model)
    assert_matches(session.run(None, feeds), reference(model, feeds))
    assert (kernels(session) == ["softmax"]) == fuses


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (on("ReduceSum", normal(2, 3), Fixed([2])), "axis 2 is outside"),
        (on("ArgMax", normal(0, 3)), "axis 0 is empty"),
        (on("TopK", normal(3), Fixed([4])), "k is 4"),
        (on("MaxPool", normal(1, 1, 3), kernel_shape=[4]), "exceeds"),
        (on("MaxPool", normal(1, 1, 3), kernel_shape=[2], strides=[0]), "positive"),
        (on("NegativeLogLikelihoodLoss", normal(2, 3), np.int64([0, 3])), "out of range"),
    ],
)
def test_bad_input_names_the_cause(case, message):
    with pytest.raises(wgpu_ep.InputError, match=f"{case.op_type}.*{message}"):
        case.run()
