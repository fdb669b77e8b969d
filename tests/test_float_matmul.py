"""MatMul, Gemm, FusedMatMul and MatMulNBits on the float kernels."""

import numpy as np
import pytest
from support import (
    DEVICES,
    assert_matches,
    check,
    kernels,
    make_model,
    node,
    open_session,
    reference,
)

import wgpu_ep

MATMUL = node("MatMul", ["a", "b"])
TILES = {
    "wgpu": {1: "direct 1x64", 3: "direct 4x64", 37: "direct 16x32"},
    "core": {1: "vector 1x8", 7: "vector 4x8", 37: "staged 16x32", 515: "staged 64x64"},
}
# Dawn is the stricter judge of barriers, and only the hardware tiles have any.
OPTIONS = DEVICES | {"dawn": DEVICES["dawn"] | {"tiles": "hardware"}}
TILES["dawn"] = TILES["core"]
on_both_tilings = pytest.mark.parametrize("name", ["wgpu", "core"])


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def octets(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def nbits(depth, columns, bits=4, block=32, zero_points=None, bias=False):
    blocks = -(-depth // block)
    constants = {"b": octets(columns, blocks, block * bits // 8), "s": floats(columns, blocks)}
    if zero_points == "packed":
        constants["z"] = octets(columns, -(-blocks * bits // 8))
    elif zero_points == "float":
        constants["z"] = floats(columns * blocks) + 8
    if bias:
        constants["c"] = floats(columns)
    inputs = ["a", *(name if name in constants else "" for name in "bsz-c")]
    return node("MatMulNBits", inputs, K=depth, N=columns, bits=bits, block_size=block), constants


def check_each_tile(name, family, product, constants, depth):
    model = make_model(product, {"a": floats(1, 1, depth)}, constants)
    session = open_session(model, OPTIONS[name])
    for rows, tile in TILES[name].items():
        feeds = {"a": floats(1, rows, depth)}
        assert_matches(session.run(None, feeds), reference(model, feeds))
        assert kernels(session) == [f"{family}-{tile}"]


@pytest.mark.parametrize(
    ("name", "depth"), [("wgpu", 70), ("core", 70), ("core", 96), ("dawn", 72)]
)
def test_each_tile_multiplies_by_a_weight(name, depth):
    check_each_tile(name, "float", MATMUL, {"b": floats(depth, 67)}, depth)


@on_both_tilings
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 1, 19, 5), (3, 5, 6)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((5,), (5,)),
        ((3, 0), (0, 2)),
        ((0, 4), (4, 2)),
    ],
)
def test_shapes_follow_numpy(name, left, right):
    feeds = {"a": floats(*left), "b": floats(*right) + 1}
    session = open_session(make_model(MATMUL, feeds), DEVICES[name])
    assert_matches(session.run(None, feeds), [np.asarray(feeds["a"] @ feeds["b"])])


@on_both_tilings
def test_heads_are_multiplied_where_they_lie(name):
    nodes = [
        node("Reshape", ["x", "heads"], ["split"]),
        node("Relu", ["split"], ["r"]),
        node("Transpose", ["r"], ["q"], perm=[0, 2, 1, 3]),
        node("Transpose", ["r"], ["k"], perm=[0, 2, 3, 1]),
        node("MatMul", ["q", "k"], ["scores"]),
        node("MatMul", ["scores", "q"]),
    ]
    heads = {"heads": np.array([0, 0, 3, 8])}
    session = check(nodes, {"x": floats(2, 21, 24)}, heads, DEVICES[name])
    assert kernels(session) == ["map", *[f"float-{TILES[name][37]}"] * 2]


@on_both_tilings
@pytest.mark.parametrize("rows", [3, 20])
def test_a_nan_stays_in_its_own_row(name, rows):
    a = floats(rows, 70)
    a[1, :2] = np.nan, np.inf
    check(MATMUL, {"a": a}, {"b": floats(70, 67)}, DEVICES[name])


def test_one_plan_serves_any_depth_and_width():
    model = make_model(MATMUL, {"a": floats(2, 2), "b": floats(2, 2)})
    session, plans = open_session(model, DEVICES["core"]), set()
    for rows, depth, columns in [(20, 5, 3), (33, 64, 40), (17, 2, 2)]:
        feeds = {"a": floats(rows, depth), "b": floats(depth, columns)}
        assert_matches(session.run(None, feeds), reference(model, feeds))
        plans.add(session.program.latest.plan)
    assert len(plans) == 1


@on_both_tilings
@pytest.mark.parametrize(
    ("attributes", "bias"),
    [({"transB": 1}, (6,)), ({"transA": 1, "alpha": 0.3, "beta": -2.0}, (19, 1))],
)
def test_gemm_and_its_activation_are_one_pass(name, attributes, bias):
    a, b = floats(19, 8), floats(8, 6)
    a, b = (a.T.copy(), b) if "transA" in attributes else (a, b.T.copy())
    nodes = [node("Gemm", ["a", "b", "c"], ["g"], **attributes), node("Relu", ["g"])]
    session = check(nodes, {"a": a}, {"b": b, "c": floats(*bias)}, DEVICES[name])
    assert kernels(session) == [f"float-{TILES[name][37]}"]


def test_gemm_keeps_the_leading_axes_of_a():
    feeds, constants = {"a": floats(2, 8, 19)}, {"b": floats(8, 6), "c": floats(6)}
    model = make_model(node("Gemm", ["a", "b", "c"], transA=1), feeds, constants, opset=29)
    expected = feeds["a"].swapaxes(1, 2) @ constants["b"] + constants["c"]
    assert_matches(open_session(model, DEVICES["wgpu"]).run(None, feeds), [expected])


def test_integer_matrices_are_refused_so_that_the_cpu_can_take_them():
    feeds = {"a": np.ones((2, 2), np.int32), "b": np.ones((2, 2), np.int32)}
    with pytest.raises(wgpu_ep.UnsupportedError, match="int32 matrices"):
        open_session(make_model(MATMUL, feeds)).run(None, feeds)


def test_fused_matmul_moves_axes():
    product = node("FusedMatMul", ["a", "b"], alpha=0.5, transB=1, transBatchA=1, transBatchB=1)
    session = check(product, {"a": floats(3, 2, 5), "b": floats(4, 2, 5)}, None, DEVICES["wgpu"])
    assert kernels(session) == ["float-direct 4x64"]


def test_float16_is_summed_in_float32():
    a, b = floats(3, 512).astype(np.float16), floats(512, 5).astype(np.float16)
    session = open_session(make_model(MATMUL, {"a": a}, {"b": b}), DEVICES["wgpu"])
    exact = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float16)
    np.testing.assert_array_max_ulp(session.run(None, {"a": a})[0], exact, 1)


def test_a_weight_past_the_binding_limit():
    columns = 33_000
    weight = np.resize(floats(100_003), (columns, 1024))
    product = node("Gemm", ["a", "b"], transB=1)
    session = check(product, {"a": floats(1, 1024)}, {"b": weight}, DEVICES["core"])
    assert weight.nbytes > session.device.target.binding_bytes


def test_an_output_past_the_binding_limit():
    feeds, constants = {"a": floats(1100, 4)}, {"b": floats(4, 30_600)}
    model = make_model(MATMUL, feeds, constants)
    session = open_session(model, {**DEVICES["wgpu"], "limits": "default"})
    (product,) = session.run(None, feeds)
    assert product.nbytes > session.device.target.binding_bytes
    rows = np.r_[0:1100:50, 1090:1100]
    assert_matches([product[rows]], [feeds["a"][rows] @ constants["b"]])


@pytest.mark.parametrize(
    ("name", "bits", "block", "zero_points"),
    [
        ("wgpu", 4, 32, None),
        ("core", 4, 32, "packed"),
        ("core", 8, 64, "packed"),
        ("dawn", 4, 16, "float"),
    ],
)
def test_each_tile_multiplies_by_packed_weights(name, bits, block, zero_points):
    product, constants = nbits(150, 67, bits, block, zero_points, bias=True)
    check_each_tile(name, f"int{bits}", product, constants, 150)


@on_both_tilings
@pytest.mark.parametrize(("bits", "block"), [(2, 16), (2, 64), (4, 128), (8, 16)])
def test_whole_blocks_of_each_width(name, bits, block):
    product, constants = nbits(640, 9, bits, block, "packed")
    session = check(product, {"a": floats(1, 640)}, constants, DEVICES[name])
    assert kernels(session) == [f"int{bits}-{TILES[name][1]}"]


@pytest.mark.parametrize(
    ("changed", "depth", "message"),
    [
        ({}, 65, r"A has shape \[1, 65\], but K is 64"),
        ({"s": floats(5, 3)}, 64, r"scales has shape \[5, 3\], but must be \[5, 2\]"),
        ({"z": octets(5, 2)}, 64, r"zero_points has shape \[5, 2\], but must be \[5, 1\]"),
    ],
)
def test_packed_weights_of_the_wrong_shape_are_named(changed, depth, message):
    product, constants = nbits(64, 5, zero_points="packed")
    feeds = {"a": floats(1, depth)}
    with pytest.raises(wgpu_ep.InputError, match=message):
        open_session(make_model(product, feeds, constants | changed)).run(None, feeds)


def test_a_mismatch_is_named_and_the_session_still_works():
    session = check(MATMUL, {"a": floats(3, 70)}, {"b": floats(70, 67)}, DEVICES["wgpu"])
    with pytest.raises(wgpu_ep.InputError, match=r"\[3, 6\] and \[70, 67\] cannot be multiplied"):
        session.run(None, {"a": floats(3, 6)})
    assert session.run(None, {"a": floats(2, 70)})[0].shape == (2, 67)
