"""Elementwise operators: accuracy over the whole float range, and exact integers."""

import math

import numpy as np
import pytest
from families import Case, Computed, Fixed, normal, on, whole
from onnx import TensorProto
from support import DEVICES, assert_matches, kernels, make_model, node, open_session

import wgpu_ep

SPECIAL = np.float32([0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 21, -21, np.inf, -np.inf, np.nan])
MAGNITUDES = np.float32([*np.geomspace(1e-30, 1e38, 1500), *np.linspace(0, 12, 1500)])
EDGES = np.float32(
    [*(np.arange(1, 99) * np.pi / 2), *(1 + np.arange(-50, 50) * 2.0**-23), 88.5, 89.2]
)
SWEEP = np.concatenate([SPECIAL, MAGNITUDES, -MAGNITUDES, EDGES, -EDGES])
FUNCTIONS = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Erf": np.vectorize(math.erf),
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.round,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}


def assert_close(actual, function, *inputs, rtol):
    """Each element on its own, against float64. A GPU may flush subnormals to zero."""
    with np.errstate(all="ignore"):
        expected = function(*(each.astype(np.float64) for each in inputs)).astype(actual.dtype)
    np.testing.assert_allclose(actual, expected, rtol, atol=2e-38)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_accurate_at_every_magnitude(name):
    (actual,) = on(name, SWEEP, opset=29).run()
    assert_close(actual, FUNCTIONS[name], SWEEP, rtol=2e-6)


def test_the_function_library_runs_on_dawn():
    feeds, names = {"x": SWEEP}, list(FUNCTIONS)
    model = make_model([node(name, ["x"], [name]) for name in names], feeds, None, names, 29)
    for name, actual in zip(
        names, open_session(model, DEVICES["dawn"]).run(None, feeds), strict=True
    ):
        assert_close(actual, FUNCTIONS[name], SWEEP, rtol=2e-6)


def test_gelu_keeps_its_digits_below_zero():
    x = np.linspace(-6, 6, 999, dtype=np.float32)
    (actual,) = on("Gelu", x).run()
    assert_close(actual, lambda x: x / 2 * np.vectorize(math.erfc)(-x / 2**0.5), x, rtol=1e-5)


@pytest.mark.parametrize("runtime", ["wgpu", "dawn"])
@pytest.mark.parametrize(
    ("name", "function", "attributes"),
    [
        ("Pow", np.power, {}),
        ("Div", np.divide, {}),
        ("Mod", np.fmod, {"fmod": 1}),
        ("Mod", np.mod, {}),
        ("Max", np.maximum, {}),
        ("Min", np.minimum, {}),
        ("Equal", np.equal, {}),
        ("Less", np.less, {}),
        ("GreaterOrEqual", np.greater_equal, {}),
    ],
)
def test_pairs_of_special_values(name, function, attributes, runtime):
    x, y = SPECIAL[:, None], SPECIAL[None]
    (actual,) = on(name, x, y, opset=29, **attributes).run(options=DEVICES[runtime])
    assert_close(actual, function, x, y, rtol=5e-6)


def test_a_negated_comparison_is_true_for_nan():
    feeds = {"a": SPECIAL[:, None], "b": SPECIAL[None]}
    model = make_model([node("Less", ["a", "b"], ["less"]), node("Not", ["less"])], feeds)
    assert_matches(open_session(model).run(None, feeds), [~(feeds["a"] < feeds["b"])])


def test_division_and_remainder_are_exact():
    x, y = normal(4000) * MAGNITUDES[500:900].repeat(10), normal(4000, seed=1)
    np.testing.assert_array_equal(on("Div", x, y).run()[0], x / y)
    np.testing.assert_array_equal(on("Mod", x, y, fmod=1).run()[0], np.fmod(x, y))


def pair(n, dtype=np.float32):
    return normal(2, n, 3, dtype=dtype), normal(n, 1, dtype=dtype, seed=1)


def integers(dtype, bound=100):
    low = 0 if np.dtype(dtype).kind == "u" else -bound

    def inputs(n):
        divisors = whole(low, bound, n, 1, dtype=dtype, seed=1) | 1
        return Computed(whole(low, bound, 2, n, 3, dtype=dtype)), Computed(divisors)

    return inputs


def flags(n):
    return Computed(whole(0, 2, n, 4, dtype=bool)), Computed(whole(0, 2, 4, dtype=bool))


CASES = [
    *(Case(name, pair) for name in ("Add", "Sub", "Mul", "Greater", "LessOrEqual", "PRelu")),
    *(Case(name, lambda n: pair(n, np.float16), bound=1e-3) for name in ("Add", "Div", "Max")),
    *(Case(name, lambda n: [normal(n, 3, seed=k) for k in range(11)]) for name in ("Sum", "Mean")),
    *(Case(name, lambda n: [normal(n, 7)]) for name in ("Elu", "Selu", "Celu", "Mish", "Softsign")),
    *(Case(name, flags) for name in ("And", "Or", "Xor", "Equal")),
    *(Case(name, integers(np.int64, 40000)) for name in ("Sub", "Mul", "Div", "Mod", "Less")),
    *(Case(name, integers(np.int32, 2**31 - 1)) for name in ("Add", "Mul", "Div", "BitwiseXor")),
    *(Case(name, integers(np.uint32, 2**32 - 1)) for name in ("Max", "Mod", "BitwiseAnd")),
    *(Case(name, integers(np.int8)) for name in ("Mul", "Min", "Mod")),
    *(Case(name, lambda n: integers(np.int64)(n)[:1]) for name in ("Abs", "Neg", "Sign")),
    Case("Mod", integers(np.int32), {"fmod": 1}),
    Case("BitwiseNot", lambda n: integers(np.uint8)(n)[:1]),
    Case("BitShift", integers(np.uint32, 31), {"direction": "LEFT"}),
    Case("BitShift", integers(np.uint8, 7), {"direction": "RIGHT"}),
    Case("Div", lambda n: (whole(-99, 99, n), Fixed(np.int64(-7))), kernel=None),
    Case("Add", lambda n: (whole(2**40, 2**50, n), Fixed(np.int64(2**60))), kernel=None),
    Case("Pow", lambda n: (normal(n, 4), Fixed(np.float32(3)))),
    Case("Pow", lambda n: (abs(normal(n, 9)), normal(9))),
    Case("Pow", lambda n: (Computed(whole(-9, 9, n, 9)), whole(0, 9, 9))),
    Case("Pow", lambda n: (Computed(whole(-999, 999, n, 9)), Fixed(np.float32(3)))),
    Case("Pow", lambda n: (whole(0, 9999, n) ** 2 - 1, Fixed(np.float32(0.5))), kernel=None),
    Case("Cast", lambda n: [whole(2**40, 2**50, n)], {"to": TensorProto.FLOAT}, kernel=None),
    Case("Where", lambda n: (flags(n)[0], normal(2, 1, 4), Fixed(np.float32(-np.inf)))),
    Case("Clip", lambda n: (normal(n, 4), None, np.float32(n / 7))),
    Case("Clip", lambda n: [normal(n, 4)], {"min": -1.0}, opset=10),
    Case("Gelu", lambda n: [normal(n, 4)], {"domain": "com.microsoft"}),
    Case("QuickGelu", lambda n: [normal(n, 4)]),
    *(
        Case("Cast", lambda n: [abs(normal(n, 5)) * 9], {"to": to}, bound=0)
        for to in (TensorProto.FLOAT16, TensorProto.UINT8, TensorProto.INT64, TensorProto.BOOL)
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_onnxruntime(case):
    case.check()


LARGE = Computed(np.int64([2**31 - 1, 5]))
LEAST = Computed(np.int64([-(2**31), 5]))


@pytest.mark.parametrize(
    "case",
    [
        on("Add", LARGE, Fixed(np.int64(1))),
        on("Sub", LEAST, Fixed(np.int64(1))),
        on("Mul", LARGE, LARGE),
        on("Div", LEAST, Fixed(np.int64(-1))),
        on("Neg", LEAST),
        on("Abs", LEAST),
        on("Pow", Computed(np.int64([2, 2])), np.int64([3, 31])),
        on("Sub", Computed(np.uint64([1, 1])), Fixed(np.uint64(2))),
        on("BitShift", Computed(np.uint64([1, 2])), np.uint64([31, 31]), direction="LEFT"),
        on("BitwiseNot", Computed(np.uint64([1, 2]))),
        on("Cast", np.float32([1, 3e9]), to=TensorProto.INT64),
        on("Cast", np.float32([1, np.nan]), to=TensorProto.INT64),
        on("Max", LARGE, np.int64([1, 2**40])),
        on("ReduceSum", LARGE),
        on("ReduceProd", LARGE),
        on("CumSum", LARGE, Fixed(np.int64(0))),
    ],
    ids=str,
)
def test_a_64_bit_result_that_does_not_fit_is_an_error(case):
    with pytest.raises(wgpu_ep.WgpuEpError, match="32-bit"):
        case.run()


@pytest.mark.parametrize("name", ["Div", "Mod"])
@pytest.mark.parametrize("place", [Computed, np.asarray])
def test_integer_division_by_zero_is_an_error_and_the_session_goes_on(name, place):
    case = Case(name, lambda divisor: (place(np.int32([6, 7])), place(np.int32([1, divisor]))))
    model, good = case.build(4)
    session = open_session(model)
    for _ in range(2):
        with pytest.raises(wgpu_ep.InputError, match=f"{name}.*divided by zero"):
            session.run(None, case.build(0)[1])
        assert session.run(None, good)[0][1] == {"Div": 1, "Mod": 3}[name]


def test_a_chain_of_operators_is_one_dispatch():
    names = ["Abs", "Sqrt", "Neg", "Exp", "Sin"]
    nodes = [node(name, [f"v{at}"], [f"v{at + 1}"]) for at, name in enumerate(names)]
    feeds = {"v0": normal(9, 4)}
    session = open_session(make_model(nodes, feeds))
    assert_matches(session.run(None, feeds), [np.sin(np.exp(-np.sqrt(abs(feeds["v0"]))))])
    assert kernels(session) == ["map"]


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (on("Add", normal(2), normal(3)), wgpu_ep.InputError, "do not broadcast"),
        (on("Add", normal(2), whole(0, 2, 2)), wgpu_ep.InputError, "int64"),
        (on("Exp", normal(2, dtype=float)), wgpu_ep.UnsupportedError, "float64"),
        (on("Pow", LARGE, Fixed(np.float32(0.5))), wgpu_ep.UnsupportedError, "whole"),
        (on("Shrink", np.int32([1, 2])), wgpu_ep.UnsupportedError, "int32"),
        (on("Gelu", normal(2), approximate="fast"), wgpu_ep.UnsupportedError, "approximate"),
    ],
)
def test_refusals_name_the_cause(case, error, message):
    with pytest.raises(error, match=message):
        case.run()
