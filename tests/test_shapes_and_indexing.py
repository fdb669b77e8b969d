"""Views, shape arithmetic, gathers and scatters."""

import tracemalloc

import numpy as np
import pytest
from families import Case, Computed, Fixed, normal, on, whole
from onnx import TensorProto, numpy_helper
from support import assert_matches, kernels, make_model, node, open_session, reference

import wgpu_ep


def cube(n):
    return [normal(3, n, 4)]


def image(n):
    return [normal(1, 8, 2 * n, 6)]


def given(inputs, *values):
    return lambda n: [*inputs(n), *(None if each is None else Fixed(each) for each in values)]


def scattered(place, dtype=np.float32):
    def inputs(n):
        pairs = np.stack([whole(-3, 3, 20), whole(0, n, 20, seed=1)], -1)
        return [normal(3, n, 4, dtype=dtype), place(pairs), normal(20, 4, dtype=dtype)]

    return inputs


def permutation(n):
    return np.argsort(normal(2, n, 3), 1)[:, :4] - n


CASES = [
    Case("Concat", lambda n: [normal(2, k + n, 3) for k in range(19)], {"axis": 1}),
    Case("Concat", lambda n: [whole(-9, 9, n, k, dtype=np.int8) for k in (3, 0, 2)], {"axis": -1}),
    Case("Concat", lambda n: [whole(0, 9, n), Fixed([2**50])], {"axis": 0}, kernel=None),
    Case("Tile", given(cube, [2, 3, 1])),
    Case("Trilu", given(cube, -1)),
    Case("Trilu", lambda n: [whole(0, 9, n, n), np.int64(n - 6)], {"upper": 0}, kernel=None),
    *(
        Case("Pad", given(cube, [0, 2, 3, 1, 4, 0]), {"mode": mode})
        for mode in ("constant", "edge", "reflect", "wrap")
    ),
    Case("Pad", given(cube, [-1, 2], np.float32(7), [1])),
    Case("Pad", lambda n: [whole(0, 9, n), Fixed([2, -1])], kernel=None),
    Case("DepthToSpace", image, {"blocksize": 2, "mode": "CRD"}),
    Case("SpaceToDepth", image, {"blocksize": 2}),
    Case("Resize", given(image, None, np.float32([1, 1, 1.5, 0.5]))),
    Case("Resize", given(image, None, None, [1, 8, 7, 9]), {"mode": "linear"}, kernel="reduce"),
    Case(
        "Resize", given(image, None, np.float32([1, 1, 2, 3])), {"mode": "cubic"}, kernel="reduce"
    ),
    Case("Range", lambda n: np.int64([n, -9, -2]), kernel=None),
    Case("Range", lambda n: np.float32([0.5, n, 0.25]), kernel=None),
    Case("OneHot", given(lambda n: [whole(-7, 7, n, 2)], 5, np.float32([2, 3])), {"axis": 1}),
    Case("ReverseSequence", lambda n: [*cube(n), whole(1, 4, n)]),
    Case("Compress", lambda n: [*cube(n), np.arange(n) % 2 == 0], {"axis": 1}),
]
for place in (np.asarray, Computed):
    CASES += [
        Case("Gather", lambda n, place=place: [*cube(n), place(whole(-n, n, 2, 3))], {"axis": 1}),
        Case("GatherElements", lambda n, at=place: [*cube(n), at(permutation(n))], {"axis": 1}),
        Case(
            "GatherND",
            lambda n, place=place: [*cube(n), place(whole(-n, n, 3, 2, 1))],
            {"batch_dims": 1},
        ),
        Case(
            "ScatterElements",
            lambda n, place=place: [*cube(n), place(permutation(n)), normal(2, 4, 3)],
            {"axis": 1},
        ),
        *(
            Case("ScatterND", scattered(place), {"reduction": name}, kernel="reduce")
            for name in ("add", "mul", "max")
        ),
    ]
CASES.append(Case("ScatterND", scattered(np.asarray, np.int64), {"reduction": "add"}, kernel=None))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_onnxruntime(case):
    case.check()


def check_one_plan(nodes, constants, opset=17):
    model = make_model(nodes, {"x": normal(2, 3, 4)}, constants, opset=opset)
    session = open_session(model)
    for shape in ((2, 3, 4), (5, 17, 4), (3, 6, 4)):
        feeds = {"x": normal(*shape)}
        assert_matches(session.run(None, feeds), reference(model, feeds))
    assert session.program.plans_made == 1
    return kernels(session)


def test_views_need_no_dispatch():
    nodes = [
        node("Neg", ["x"], ["negated"]),
        node("Split", ["negated", "parts"], ["front", "back"], axis=2),
        node("Squeeze", ["front", "two"], ["squeezed"]),
        node("Unsqueeze", ["squeezed", "two"], ["column"]),
        node("Expand", ["column", "three"], ["wide"]),
        node("Mul", ["wide", "back"], ["product"]),
        node("Flatten", ["product"]),
    ]
    assert check_one_plan(nodes, {"parts": [1, 3], "two": [2], "three": [3]}) == ["map"]


def test_an_exporters_shape_arithmetic_stays_on_the_host_and_in_one_plan():
    one = numpy_helper.from_array(np.int64([1]))
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "one"], ["length"]),
        node("Slice", ["shape", "zeros", "twos"], ["leading"]),
        # How torch writes expand(batch, length, -1).
        node("Concat", ["leading", "minus"], ["wanted"], axis=0),
        node("Shape", ["wanted"], ["rank"]),
        node("ConstantOfShape", ["rank"], ["ones"], value=one),
        node("Equal", ["wanted", "minus"], ["free"]),
        node("Where", ["free", "ones", "wanted"], ["target"]),
        # Logarithmic position buckets, as in T5.
        node("Range", ["one", "limit", "one"], ["positions"]),
        node("Add", ["length", "one"], ["limit"]),
        node("Cast", ["positions"], ["real"], to=TensorProto.FLOAT),
        node("Log", ["real"], ["log"]),
        node("Cast", ["log"], ["buckets"], to=TensorProto.INT64),
        node("Min", ["buckets", "one"], ["clipped"]),
        node("Gather", ["table", "clipped"], ["bias"]),
        node("Expand", ["bias", "target"], ["spread"]),
        node("Cast", ["length"], ["real_length"], to=TensorProto.FLOAT),
        node("Sqrt", ["real_length"], ["root"]),
        node("Div", ["x", "root"], ["scaled"]),
        node("Add", ["scaled", "spread"], ["sum"]),
        node("ReduceProd", ["shape"], ["size"]),
        node("Div", ["size", "twos"], ["half"]),
        node("Concat", ["half", "minus"], ["folded"], axis=0),
        node("Reshape", ["sum", "folded"]),
    ]
    constants = {"one": 1, "zeros": [0], "twos": [2], "minus": [-1], "table": normal(2, 4)}
    assert set(check_one_plan(nodes, constants)) == {"map"}


def test_a_checked_producer_is_not_asked_for_elements_that_it_lacks():
    nodes = [
        node("Cast", ["x"], ["whole"], to=TensorProto.INT32),
        node("Div", ["whole", "whole"], ["ones"]),
        node("Concat", ["ones", "tail"], axis=0),
    ]
    feeds = {"x": np.float32([3, 4])}
    session = open_session(make_model(nodes, feeds, {"tail": np.zeros(99, np.int32)}))
    assert session.run(None, feeds)[0].tolist() == [1, 1, *[0] * 99]


@pytest.mark.parametrize("place", [np.asarray, Fixed])
@pytest.mark.parametrize("side", [30_000, 2**20, 2**40])
@pytest.mark.parametrize("name", ["ConstantOfShape", "Expand", "Tile", "Range", "Pad"])
def test_a_huge_result_is_refused_from_its_shape(name, side, place):
    shape, seed = place(np.int64([side, side])), place(np.int64([[1]]))
    inputs = {
        "ConstantOfShape": [shape],
        "Range": [place(np.int64(each)) for each in (0, min(side**2, 2**62), 1)],
        "Pad": [seed, place(np.int64([0, 0, side, side]))],
    }.get(name, [seed, shape])
    model, feeds = on(name, *inputs).build(0)
    session = open_session(model)
    tracemalloc.start()
    try:
        with pytest.raises(wgpu_ep.LimitError, match="past the limit"):
            session.run(None, feeds)
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("place", [np.asarray, Computed])
@pytest.mark.parametrize("name", ["Gather", "GatherElements", "GatherND", "ScatterND"])
@pytest.mark.parametrize("bad", [3, -4])
def test_an_index_out_of_range_is_an_error_and_the_session_goes_on(name, place, bad):
    updates = [normal(2, 1)] if name == "ScatterND" else []
    case = Case(name, lambda index: [normal(3, 1), place(np.int64([[0], [index]])), *updates])
    model, good = case.build(2)
    session = open_session(model)
    for _ in range(2):
        with pytest.raises(wgpu_ep.InputError, match=f"{name}.*'x1.*range"):
            session.run(None, case.build(bad)[1])
        assert_matches(session.run(None, good), reference(model, good))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (on("Concat", normal(2, 3), normal(2, 4), axis=0), r"shape \[2, 4\]"),
        (on("ConstantOfShape", np.int64([2, -1])), "negative"),
        (on("Expand", normal(2), np.int64([3])), "do not broadcast"),
        (on("Squeeze", normal(2, 3), Fixed([0])), "not of size 1"),
        (on("Split", normal(4), Fixed([3])), "cannot be split"),
        (on("Range", *np.int64([0, 5, 0])), "delta is 0"),
        (on("Reshape", normal(2, 3), Fixed([4, -1])), "cannot be reshaped"),
        (on("Pad", normal(3), Fixed([-2, -2])), "remove more"),
    ],
)
def test_bad_input_names_the_cause(case, message):
    with pytest.raises(wgpu_ep.InputError, match=f"{case.op_type}.*{message}"):
        case.run()


def random_size_arithmetic(random):
    """Nodes that mix the sizes of x with small constants, then slice and count by the results."""
    nodes = [node("Shape", ["x"], ["shape"])]
    nodes += [node("Gather", ["shape", f"axis{at}"], [f"v{at}"]) for at in range(2)]
    constants = {"axis0": [0], "axis1": [1], **{f"c{k}": [k] for k in (-3, -1, 1, 2, 5)}}
    numbers, values = list(constants)[2:], ["v0", "v1"]
    for at in range(2, 9):
        op_type = random.choice(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Where"])
        seconds = numbers if op_type in ("Div", "Mod") else numbers + values
        operands = [random.choice(values), random.choice(seconds)]
        if op_type == "Where":
            nodes.append(node("Equal", operands, [f"same{at}"]))
            operands = [f"same{at}", *random.choice(values, 2)]
        nodes.append(node(op_type, operands, [f"v{at}"]))
        values.append(f"v{at}")
    start, end, step = *random.choice(values, 2), random.choice(numbers)
    nodes.append(node("Slice", ["x", start, end, "axis1", step], ["sliced"]))
    nodes += [node("Squeeze", [name], [f"s{at}"]) for at, name in enumerate((start, end, step))]
    nodes.append(node("Range", ["s0", "s1", "s2"], ["range"]))
    return nodes, constants, [*values, "sliced", "range"]


@pytest.mark.parametrize("seed", range(40))
def test_size_arithmetic_is_right_on_every_replay(seed):
    random = np.random.default_rng(seed)
    nodes, constants, outputs = random_size_arithmetic(random)
    model = make_model(nodes, {"x": normal(1, 1)}, constants, outputs)
    session = open_session(model)
    for shape in random.integers(0, 9, (15, 2)):
        feeds = {"x": normal(*shape)}
        assert_matches(session.run(None, feeds), reference(model, feeds))
