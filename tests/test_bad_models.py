"""A bad model gives an error that names the cause, and the device still works afterwards."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import DEVICES, assert_matches, make_model, node, open_session

import wgpu_ep

X = {"x": np.ones((2, 4), np.float32)}
W = {"w": np.arange(4, dtype=np.float32)}


def good():
    return make_model(node("Add", ["x", "w"]), X, W)


@pytest.fixture(params=["wgpu", "dawn"])
def refused(request):
    """Gives a function that expects loading or running a model to fail."""
    options = DEVICES[request.param]

    def expect(model, cause, feeds=X, kind=wgpu_ep.WgpuEpError):
        with pytest.raises(kind, match=cause):
            open_session(model, options).run(None, feeds)
        assert_matches(open_session(good(), options).run(None, X), [X["x"] + W["w"]])

    return expect


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (good().SerializeToString()[:60], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>Not found</html>", "another format"),
    ],
)
def test_bad_file(refused, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bad.onnx").write_bytes(content)
    refused(tmp_path / "bad.onnx", rf"bad\.onnx.*{cause}", kind=wgpu_ep.ModelError)


def test_not_a_file(refused, tmp_path):
    refused(tmp_path, "cannot read")
    refused(None, "path, bytes or a ModelProto")


def test_a_file_cut_at_any_byte_is_refused():
    model = make_model(node("Add", ["x", "w"]), X, W)
    del model.opset_import[1:]
    content = model.SerializeToString()
    for length in range(len(content)):
        with pytest.raises(wgpu_ep.ModelError):
            open_session(content[:length])


def save_external(path, location):
    model = good()
    weight = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(weight, str(location), 0, 16)
    weight.ClearField("raw_data")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_that_is_missing_or_short(refused, tmp_path):
    path = save_external(tmp_path / "model.onnx", "weights.bin")
    refused(path, r"'w'.*weights\.bin is missing")
    W["w"][:3].tofile(tmp_path / "weights.bin")
    refused(path, r"weights\.bin is truncated")


def test_external_data_outside_the_folder(refused, tmp_path, monkeypatch):
    W["w"].tofile(tmp_path / "outside.bin")
    path = tmp_path / "folder" / "model.onnx"
    for location in ("../outside.bin", tmp_path / "outside.bin"):
        refused(save_external(path, location), "outside the model's folder")
    path.with_name("link.bin").symlink_to(tmp_path / "outside.bin")
    refused(save_external(path, "link.bin"), "outside the model's folder")
    monkeypatch.chdir(tmp_path)
    refused(save_external(path, "outside.bin").read_bytes(), "must be given as a path")


@pytest.mark.parametrize("store", ["models--some--name/blobs", "blobs/3f"])
def test_external_data_in_a_hugging_face_cache_loads(tmp_path, store):
    blob = save_external(tmp_path / "models--some--name/blobs/model", "model.onnx_data")
    (tmp_path / store).mkdir(parents=True, exist_ok=True)
    W["w"].tofile(tmp_path / store / "data")
    snapshot = tmp_path / "models--some--name/snapshots/main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(blob)
    (snapshot / "model.onnx_data").symlink_to(tmp_path / store / "data")
    session = open_session(snapshot / "model.onnx")
    (tmp_path / store / "data").write_bytes(b"")
    assert_matches(session.run(None, X), [X["x"] + W["w"]])


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([node("Add", ["x", "y"], ["a"]), node("Relu", ["a"])], "cycle"),
        ([node("Add", ["x", "y"])], "cycle"),
        ([node("Add", ["x", "ghost"])], "ghost"),
        ([node("Relu", ["x"]), node("Tanh", ["x"])], "'y'"),
        ([node("Add", ["x"], name="sum")], "'sum'.*lacks"),
        ([node("Transpose", ["x"], perm=[0, 0], name="turn")], "turn"),
        ([node("Transpose", ["x"], perm="up", name="turn")], "turn"),
        ([node("Gather", ["x", "ids"], axis=5, name="pick")], "pick.*axis 5"),
        ([node("Gather", ["x", "ids"], axis=[1], name="pick")], "pick"),
        ([node("Reshape", ["x", "ids"], name="fold")], "fold"),
        ([node("MatMul", ["x", "three"], name="project")], "project"),
        ([node("Add", ["x", "three"], name="sum")], "sum.*broadcast"),
        ([node("Add", ["x", "ids"], name="sum")], "sum"),
        ([node("LayerNormalization", ["x", "three"], name="norm")], "norm"),
    ],
)
def test_graph_that_contradicts_itself(refused, nodes, cause):
    constants = {"three": np.ones(3, np.float32), "ids": np.int64([1])}
    refused(make_model(nodes, X, constants), cause)


@pytest.mark.parametrize(
    ("heads", "columns", "biases", "scales"),
    [(0, 12, 12, 1), (3, 12, 12, 1), (2, 13, 13, 1), (2, 12, 6, 1), (2, 12, 12, 5)],
)
def test_attention_weights_that_contradict_each_other(refused, heads, columns, biases, scales):
    feeds = {"x": np.ones((1, 2, 4), np.uint8)}
    constants = {
        "w": np.ones((4, columns), np.int8),
        "bias": np.ones(biases, np.float32),
        "x_scale": np.float32(1),
        "w_scale": np.ones(scales, np.float32),
    }
    attention = node("QAttention", ["x", *constants], num_heads=heads, name="attend")
    refused(make_model(attention, feeds, constants), "attend", feeds)


@pytest.mark.parametrize("dimensions", [[5], [2**20, 2**20], [-4]])
def test_weight_whose_shape_contradicts_its_data(refused, dimensions):
    model = good()
    model.graph.initializer[0].dims[:] = dimensions
    refused(model, "'w'", kind=wgpu_ep.ModelError)


def test_function_that_calls_itself(refused):
    call = helper.make_node("Again", ["x"], ["y"], domain="local")
    model = make_model(call, X)
    model.opset_import.append(helper.make_opsetid("local", 1))
    model.functions.append(
        helper.make_function("local", "Again", ["x"], ["y"], [call], model.opset_import)
    )
    refused(model, "(?i)cycl|recurs", kind=wgpu_ep.ModelError)


ONE = numpy_helper.from_array(np.ones(1, np.float32))


@pytest.mark.parametrize("side", [2**20, 46_000])
@pytest.mark.parametrize(
    "nodes",
    [
        [node("ConstantOfShape", ["shape"], value=ONE)],
        [node("ConstantOfShape", ["shape"], ["a"], value=ONE), node("Add", ["a", "x"])],
        [node("ConstantOfShape", ["shape"], ["a"], value=ONE), node("Sqrt", ["a"])],
        [node("Expand", ["x", "shape"])],
        [node("Expand", ["x", "shape"], ["a"]), node("Cast", ["a"], to=TensorProto.INT32)],
        [node("Tile", ["x", "shape"])],
    ],
)
def test_huge_tensor_is_refused_from_its_shape(nodes, side):
    feeds = {"x": np.ones((1, 1), np.float32)}
    model = make_model(nodes, feeds, {"shape": np.int64([side, side])})
    for options in (DEVICES["core"], DEVICES["dawn"] | {"limits": "default"}):
        session = open_session(model, options)
        tracemalloc.start()
        try:
            with pytest.raises(wgpu_ep.LimitError):
                session.run(None, feeds)
            assert tracemalloc.get_traced_memory()[1] < 50 << 20
        finally:
            tracemalloc.stop()
        assert session.program.memory.pool_bytes == session.program.memory.weight_bytes == 0


@pytest.mark.parametrize("name", ["wgpu", "dawn"])
def test_more_than_the_devices_memory_is_refused_before_any_allocation(name, monkeypatch):
    feeds = {"x": np.ones((1, 1), np.float32), "shape": np.int64([4096, 4096])}
    nodes = [node("Exp", ["x"], ["a"]), node("Expand", ["a", "shape"], ["b"]), node("Neg", ["b"])]
    model = make_model(nodes, feeds)
    session = open_session(model, DEVICES[name])
    monkeypatch.setattr(session.device, "memory_bytes", 100 << 20)
    with pytest.raises(wgpu_ep.LimitError, match=r"192 MiB.*100 MiB"):
        session.run(None, feeds)
    assert session.program.memory.pool_bytes == 0
    (small,) = session.run(None, feeds | {"shape": np.int64([2, 3])})
    assert_matches([small], [np.full((2, 3), -np.e, np.float32)])
