"""MatMulInteger against exact NumPy integers, and against onnxruntime where that is right."""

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

BYTES = (np.uint8, np.int8)


def random_bytes(random, shape, dtype):
    return random.integers(0, 256, shape, np.uint8).view(dtype)


def exact(a, b, a_zero=0, b_zero=0):
    if np.ndim(a_zero) == 1:
        a_zero = a_zero[:, None]
    return ((a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero)).astype(np.int32)


def build(values, constant=(), computed=()):
    """Values are fed, constant, or made on the GPU by a cast from floats."""
    names = [name if name in values else "" for name in ("a", "b", "a_zero", "b_zero")]
    feeds = {k: v for k, v in values.items() if k not in (*constant, *computed)}
    feeds |= {f"{name}_float": values[name].astype(np.float32) for name in computed}
    casts = [
        node("Cast", [f"{name}_float"], [name], to=2 if values[name].dtype == np.uint8 else 3)
        for name in computed
    ]
    constants = {name: values[name] for name in constant if name in values}
    return make_model([*casts, node("MatMulInteger", names)], feeds, constants), feeds


def verify(options, values, **placement):
    model, feeds = build(values, **placement)
    session = open_session(model, options)
    assert_matches(session.run(None, feeds), [exact(**values)])
    assert_projects_on(session, options)
    return session, model, feeds


@pytest.mark.parametrize(("left", "right"), list(itertools.product(BYTES, BYTES)))
def test_sign_pairings(device, left, right):
    random = np.random.default_rng(1)
    values = {
        "a": random_bytes(random, (37, 128), left),
        "b": random_bytes(random, (128, 45), right),
        "a_zero": random_bytes(random, (), left),
        "b_zero": random_bytes(random, (45,), right),
    }
    session, model, feeds = verify(device, values, constant=["b", "b_zero"], computed=["a"])
    if (left, right) != (np.uint8, np.int8) or not reference_saturates():
        assert_matches(session.run(None, feeds), reference(model, feeds))


@pytest.mark.parametrize(
    ("a", "b", "a_zero", "b_zero"),
    [
        ((2, 3, 19, 70), (70, 9), (19,), ()),
        ((2, 1, 19, 70), (3, 70, 9), (2, 1, 19, 1), (3, 1, 9)),
        ((19, 70), (2, 70, 9), (1,), (1, 9)),
    ],
)
def test_batches_with_zero_points_by_row_and_column(device, a, b, a_zero, b_zero):
    random = np.random.default_rng(2)
    shapes = {"a": a, "b": b, "a_zero": a_zero, "b_zero": b_zero}
    values = {name: random_bytes(random, shape, np.uint8) for name, shape in shapes.items()}
    verify(device, values, computed=list(values))


def test_random_shapes_share_a_handful_of_shaders(device):
    random = np.random.default_rng(3)
    example = {"a": np.zeros((1, 1), np.uint8), "b": np.zeros((1, 1), np.int8)}
    session = open_session(build(example)[0], device)
    before = session.device.compiled
    shapes = [*random.integers(1, 150, (25, 3)), (1, 300, 7), (3, 5, 1), (16, 64, 32), (700, 9, 70)]
    for rows, depth, columns in shapes:
        a, b = (
            random_bytes(random, (rows, depth), np.uint8),
            random_bytes(random, (depth, columns), np.int8),
        )
        assert_matches(session.run(None, {"a": a, "b": b}), [exact(a, b)])
        assert_projects_on(session, device)
    assert session.device.compiled - before <= 8


def test_extremes_at_depth_4096(device):
    session = None
    for a, b, a_zero, b_zero in [
        (255, 255, 0, 0),
        (0, 0, 255, 255),
        (255, 0, 0, 255),
        (1, 1, 0, 0),
    ]:
        values = {
            "a": np.full((20, 4096), a, np.uint8),
            "b": np.full((4096, 9), b, np.uint8),
            "a_zero": np.array(a_zero, np.uint8),
            "b_zero": np.array(b_zero, np.uint8),
        }
        values["a"][:, 5] = values["b"][5] = 2  # odd partial sums, which floats would round
        session, model, feeds = verify(device, values)
        assert_matches(session.run(None, feeds), reference(model, feeds))


def test_sums_wrap_like_int32():
    values = {"a": np.full((2, 40_000), 255, np.uint8), "b": np.full((40_000, 3), 255, np.uint8)}
    assert exact(**values)[0, 0] < 0
    verify(DEVICES["wgpu"], values)


@pytest.mark.parametrize(
    ("a", "b"), [((5,), (5, 3)), ((4, 5), (5,)), ((5,), (5,)), ((5,), (2, 5, 3)), ((3, 0), (0, 4))]
)
def test_vectors_and_no_depth(a, b):
    random = np.random.default_rng(4)
    values = {"a": random_bytes(random, a, np.uint8), "b": random_bytes(random, b, np.int8)}
    verify(DEVICES["core"], values | {"a_zero": np.array(9, np.uint8)}, constant=["b"])


@pytest.mark.parametrize(
    ("name", "rows", "kernel"),
    [
        ("core", 1, "dp4a-vector 1x8"),
        ("core", 13, "dp4a-vector 4x8"),
        ("core", 128, "dp4a 16x32"),
        ("core", 1030, "dp4a 64x64"),
        ("matrix", 128, "matrix"),
        ("matrix", 1030, "matrix"),
        ("matrix", 4100, "matrix"),
    ],
)
def test_each_hardware_tile(name, rows, kernel):
    random = np.random.default_rng(5)
    values = {
        "a": random_bytes(random, (rows, 512), np.uint8),
        "b": random_bytes(random, (512, 70), np.int8),
    }
    session, *_ = verify(DEVICES[name], values, constant=["b"])
    assert kernels(session)[-1].startswith(kernel)


def test_output_past_the_binding_limit():
    random = np.random.default_rng(6)
    a, b = random_bytes(random, (1100, 1), np.uint8), random_bytes(random, (1, 30522), np.int8)
    model, feeds = build({"a": a, "b": b}, constant=["b"])
    session = open_session(model, DEVICES["wgpu"] | {"limits": "default"})
    (product,) = session.run(None, feeds)
    assert product.nbytes > session.device.target.binding_bytes
    assert np.array_equal(product, a.astype(np.int32) * b)


def test_mismatched_depth_names_the_node_and_spares_the_session():
    values = {"a": np.ones((2, 3), np.uint8), "b": np.ones((3, 2), np.uint8)}
    session, _, feeds = verify(DEVICES["wgpu"], values)
    with pytest.raises(wgpu_ep.InputError, match=r"MatMulInteger.*\[2, 4\] and \[3, 2\]"):
        session.run(None, feeds | {"a": np.ones((2, 4), np.uint8)})
    assert_matches(session.run(None, feeds), [exact(**values)])
