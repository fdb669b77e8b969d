"""The interface of sessions and of `run_model`."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from support import assert_matches, kernels, make_model, node, open_session, reference

import wgpu_ep
from wgpu_ep import run
from wgpu_ep.options import CPU_PROVIDER, PROVIDER

X = {"x": np.arange(6, dtype=np.float32).reshape(2, 3)}


def adding(amount):
    return make_model(node("Add", ["x", "w"]), X, {"w": np.full(3, amount, np.float32)})


@pytest.fixture
def path(tmp_path):
    onnx.save(adding(1), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def loads(monkeypatch):
    """The models that `run_model` has loaded."""
    loaded = []

    def counted(model, **options):
        loaded.append(model)
        return wgpu_ep.InferenceSession(model, **options)

    monkeypatch.setattr(run, "InferenceSession", counted)
    return loaded


@pytest.mark.parametrize("form", [Path, str, Path.read_bytes, onnx.load])
def test_a_model_is_a_path_bytes_or_a_proto(path, form):
    assert_matches(open_session(form(path)).run(None, X), [X["x"] + 1])
    assert_matches([wgpu_ep.run_model(form(path), X)["y"]], [X["x"] + 1])


def test_the_callers_proto_is_neither_changed_nor_relied_on():
    model = adding(1)
    before = model.SerializeToString()
    session = open_session(model)
    assert model.SerializeToString() == before
    model.graph.initializer[0].raw_data = bytes(12)
    for each in (session, pickle.loads(pickle.dumps(session))):
        assert_matches(each.run(None, X), [X["x"] + 1])


def test_run_model_reuses_a_file_until_it_changes(path, loads):
    for _ in range(3):
        assert wgpu_ep.run_model(path, X)["y"][0, 0] == 1
    assert len(loads) == 1
    stamp = path.stat()
    onnx.save(adding(2), path.with_suffix(".new"), "protobuf")
    os.utime(path.with_suffix(".new"), ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    path.with_suffix(".new").replace(path)
    assert wgpu_ep.run_model(path, X)["y"][0, 0] == 2
    assert len(loads) == 2
    path.unlink()
    with pytest.raises(wgpu_ep.ModelError, match=path.name):
        wgpu_ep.run_model(path, X)


def test_run_model_notices_new_external_data(path, loads):
    onnx.save(adding(1), path, save_as_external_data=True, location="data", size_threshold=0)
    assert wgpu_ep.run_model(path, X)["y"][0, 0] == 1
    np.full(3, 5, np.float32).tofile(path.with_name("new"))
    path.with_name("new").replace(path.with_name("data"))
    assert wgpu_ep.run_model(path, X)["y"][0, 0] == 5
    assert len(loads) == 2


def test_returned_arrays_belong_to_the_caller():
    nodes = [
        node("Add", ["x", "w"], ["sum"]),
        node("Identity", ["x"], ["input"]),
        node("Identity", ["w"], ["weight"]),
        node("Shape", ["x"], ["shape"]),
    ]
    names = ["sum", "input", "weight", "shape"]
    model = make_model(nodes, X, {"w": np.ones(3, np.float32)}, names)
    feeds = {"x": X["x"].copy()}
    session, expected = open_session(model), reference(model, feeds)
    first = session.run([*names, "sum"], feeds)
    session.run(None, {"x": -feeds["x"]})
    assert_matches(first[:4], expected)
    assert not np.shares_memory(first[0], first[4])
    for array in first:
        array[...] = 99
    second = session.run(None, feeds)
    session.close()
    assert_matches(second, expected)


def test_inputs_outputs_and_metadata_read_as_on_onnxruntime():
    model = adding(1)
    declared = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3])
    model.graph.input[0].CopyFrom(declared)
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [3]))
    model.graph.output[0].type.CopyFrom(declared.type)
    model.producer_name, model.doc_string, model.model_version = "maker", "about", 7
    helper.set_model_props(model, {"labels": "a,b"})
    ours = open_session(model)
    theirs = onnxruntime.InferenceSession(model.SerializeToString())
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        mine, others = (
            [(a.name, a.type, a.shape) for a in getattr(s, method)()] for s in (ours, theirs)
        )
        assert mine == others != []
    for name, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), name)
    assert_matches(ours.run(None, X | {"w": [4, 4, 4]}), [X["x"] + 4])
    assert_matches(ours.run(None, X), [X["x"] + 1])


@pytest.mark.parametrize(
    "arguments",
    [
        {"providers": [(PROVIDER, {"fusion": "off"})]},
        {"providers": [PROVIDER, CPU_PROVIDER], "provider_options": [{"fusion": "off"}, {}]},
        {"provider_options": {"fusion": "off"}},
    ],
)
def test_each_way_to_give_options(arguments):
    session = wgpu_ep.InferenceSession(adding(1), **arguments)
    assert session.get_provider_options()[PROVIDER]["fusion"] == "off"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"providers": PROVIDER}, "list"),
        ({"providers": [PROVIDER], "provider_options": [{}, {}]}, "one dict for each"),
        ({"provider_options": {"kernle": "dp4a"}}, "kernle"),
        ({"provider_options": {"kernel": "fast"}}, "dp4a"),
        ({"sess_options": [PROVIDER]}, "SessionOptions"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(wgpu_ep.InputError, match=cause):
        wgpu_ep.InferenceSession(adding(1), **arguments)


def test_disabling_optimization_turns_fusion_off():
    model = make_model([node("Relu", ["x"], ["a"]), node("Add", ["a", "x"])], X)
    options, dispatches = wgpu_ep.SessionOptions(), []
    for level in ("ORT_ENABLE_ALL", "ORT_DISABLE_ALL"):
        options.graph_optimization_level = getattr(wgpu_ep.GraphOptimizationLevel, level)
        session = wgpu_ep.InferenceSession(model, options)
        session.run(None, X)
        dispatches.append(len(kernels(session)))
    assert dispatches == [1, 2]


def test_profiling_writes_a_trace_of_the_runs(tmp_path):
    assert open_session(adding(1)).end_profiling() == ""
    options = wgpu_ep.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = wgpu_ep.InferenceSession(adding(1), options)
    for _ in range(2):
        assert_matches(session.run(None, X), [X["x"] + 1])
    trace = Path(session.end_profiling())
    assert trace.parent == tmp_path and trace.name.startswith("trace_")
    assert [event["name"] for event in json.loads(trace.read_text())].count("upload") == 2
    assert session.end_profiling() == ""


def test_a_session_pickles_by_model_and_options(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    pickled = pickle.dumps(open_session(path.name, {"fusion": "off", "adapter": 0}))
    monkeypatch.chdir(path.anchor)
    session = pickle.loads(pickled)
    assert (session.options.fusion, session.options.adapter) == ("off", "0")
    assert_matches(session.run(None, X), [X["x"] + 1])


def test_a_closed_session_says_so():
    with open_session(adding(1)) as session:
        session.run(None, X)
    session.close()
    with pytest.raises(wgpu_ep.InputError, match="closed"):
        session.run(None, X)


def test_import_and_a_gpu_run_load_no_heavy_library(path):
    script = (
        "import sys, wgpu_ep; print(*sys.modules);"
        "wgpu_ep.run_model(sys.argv[1], {'x': [[1, 2, 3]]}); print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    imported, ran = (set(line.split()) for line in output.splitlines())
    assert not imported & {"wgpu", "wgpudawn"}
    assert not ran & {"onnxruntime", "typer", "rich", "torch", "huggingface_hub", "rattler"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_onnxruntime_starts_no_telemetry_thread():
    script = (
        "import os, wgpu_ep; count = lambda: len(os.listdir('/proc/self/task')); before = count();"
        "wgpu_ep.SessionOptions(); print(count() - before, os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    # onnxruntime also turns it off by itself in CI.
    plain = {k: v for k, v in os.environ.items() if k not in ("CI", "ORT_DISABLE_TELEMETRY")}
    output = subprocess.check_output([sys.executable, "-c", script], text=True, env=plain)
    assert output.split() == ["0", "1"]


def test_lazy_names_resolve():
    assert all(callable(getattr(wgpu_ep, name)) for name in ("compare", "OrtValue", "RunOptions"))
    assert not hasattr(wgpu_ep, "missing")
    assert (wgpu_ep.get_device(), wgpu_ep.__version__.count(".")) == ("GPU", 2)
