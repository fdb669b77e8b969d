"""Profiles, and the meter. No test depends on how long anything takes."""

import json

import numpy as np
import pytest
from rich.console import Console
from support import DEVICES, make_model, node, open_session

import wgpu_ep
from wgpu_ep import models
from wgpu_ep.cli.profile_view import print_profile
from wgpu_ep.gpu import timers
from wgpu_ep.gpu.meter import metered
from wgpu_ep.parity.inputs import make_inputs
from wgpu_ep.profiling import write_trace

PHASES = ["plan", "upload", "record", "wait", "copy"]
X = {"x": np.arange(-6, 6, dtype=np.float32).reshape(3, 4)}


@pytest.fixture(scope="module")
def decoder():
    session = open_session(models.seeded("tiny-gpt2"))
    return session, make_inputs(session.loaded.model, {"sequence": 12, "past": 3}, 0)


def printed(profile):
    console = Console(width=200)
    with console.capture() as capture:
        print_profile(console, profile)
    return capture.get()


def test_a_profile_covers_each_dispatch_once(decoder):
    session, feeds = decoder
    profile = session.profile(feeds)
    dispatches = session.program.latest.plan.dispatches
    assert [each.kernel for each in profile.dispatches] == [d.step.kernel for d in dispatches]
    assert list(profile.host_seconds()) == PHASES
    assert profile.gpu_seconds > 0 and all(each.seconds >= 0 for each in profile.dispatches)
    for totals in (profile.by_stage(), profile.by_node()):
        assert sum(total.dispatches for total in totals) == len(dispatches)
        assert sum(total.seconds for total in totals) == pytest.approx(profile.gpu_seconds)
    stages = {"quantize", "project", "attend", "present-state", "norm", "feed-forward"}
    assert stages <= {total.name for total in profile.by_stage()}
    assert all(stage in printed(profile) for stage in stages)


def test_a_profiled_call_gives_the_ordinary_outputs_across_query_sets(decoder, monkeypatch):
    monkeypatch.setattr(timers, "_SET_SIZE", 32)
    session, feeds = decoder
    with session.profiled() as profiles:
        arrays = session.run(None, feeds)
    (profile,) = profiles
    for profiled, ordinary in zip(arrays, session.run(None, feeds), strict=True):
        np.testing.assert_array_equal(profiled, ordinary)
    starts = [each.start for each in profile.dispatches]
    assert len(starts) > 16 and starts == sorted(starts) and starts[16] < starts[-1]


def test_profiling_one_call_leaves_the_calls_of_other_threads_alone(decoder, monkeypatch):
    session, feeds = decoder
    check, switched_on = session.feeds.check, []

    def checked(given):
        switched_on.append(session._profiles is not None)
        return check(given)

    monkeypatch.setattr(session.feeds, "check", checked)
    assert session.profile(feeds).dispatches
    assert switched_on == [False]


def test_an_ordinary_call_takes_no_timestamps(decoder, monkeypatch):
    session, feeds = decoder
    made = []
    handle_type = type(session.device.handle)
    monkeypatch.setattr(handle_type, "create_query_set", lambda *_, **asked: made.append(asked))
    session.run(None, feeds)
    assert not made


@pytest.mark.parametrize("name", ["wgpu", "dawn"])
def test_the_trace_has_a_track_for_the_host_and_one_for_the_gpu(name, tmp_path):
    relu = node("Relu", ["x"], name='a "quoted" </name>')
    profile = open_session(make_model(relu, X), DEVICES[name]).profile(X)
    write_trace([profile], tmp_path / "trace.json")
    events = [e for e in json.loads((tmp_path / "trace.json").read_text()) if e["ph"] == "X"]
    host, gpu = {e["name"]: e for e in events if e["tid"] == 0}, events[-1]
    assert set(PHASES) <= set(host)
    assert (gpu["tid"], gpu["name"], gpu["args"]["kernel"]) == (1, relu.name, "map")
    # With ticks of the wrong length, the GPU's work would not fit into the wait for it.
    assert 0 < gpu["dur"] <= host["wait"]["dur"]


def test_without_timestamps_there_are_host_times():
    profile = open_session(make_model(node("Relu", ["x"]), X), DEVICES["core"]).profile(X)
    assert list(profile.host_seconds()) == PHASES and not profile.dispatches
    assert "no timestamps" in printed(profile)


def test_a_model_with_nodes_on_the_cpu_is_profiled_whole():
    feeds = {"x": np.eye(3, dtype=np.float32)[None] + 1}
    nodes = [node("Relu", ["x"], ["a"]), node("Det", ["a"], ["b"]), node("Neg", ["b"])]
    with pytest.warns(wgpu_ep.FallbackWarning):
        session = wgpu_ep.InferenceSession(make_model(nodes, feeds))
    profile = session.profile(feeds)
    assert [each.sources[0].op_type for each in profile.dispatches] == ["Relu", "Neg"]
    assert set(profile.host_seconds()) == {*PHASES, "CPU nodes"}


@pytest.mark.parametrize("name", ["wgpu", "dawn"])
def test_the_meter_counts_the_bytes_of_a_call_and_then_lets_go(name):
    session = open_session(make_model(node("Relu", ["x"]), X), DEVICES[name])
    session.run(None, X)
    with metered(session.device) as traffic:
        session.run(None, X)
    session.run(None, X)
    assert (traffic.uploaded, traffic.downloaded) == (X["x"].nbytes, X["x"].nbytes)
