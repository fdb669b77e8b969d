"""`wgpu-ep bench` and `wgpu-ep tune`. No test depends on how long anything takes."""

import dataclasses
import json
import sys

import numpy as np
import onnx
import pytest
from support import DEVICES, make_model, node, open_session, relative_error

from wgpu_ep import devices, models
from wgpu_ep.bench import peers, sweeps, timing, tuner
from wgpu_ep.bench.cases import attention_case, matmul_case
from wgpu_ep.bench.check import Reference
from wgpu_ep.bench.kernels import Trial, time_case
from wgpu_ep.bench.peer_forms import peer_form
from wgpu_ep.cli import main
from wgpu_ep.generation import Decoder
from wgpu_ep.models.store import silent
from wgpu_ep.ops.matmul_tiles import candidates, size_class
from wgpu_ep.options import Options
from wgpu_ep.parity import corrections
from wgpu_ep.parity.inputs import make_inputs
from wgpu_ep.session import InferenceSession
from wgpu_ep.tuning import load_tuning, save_tuning

needs_webgpu_peer = pytest.mark.skipif(not peers.has_webgpu(), reason="needs the extra 'bench'")
SHORT = "--rounds", "1"
X = {"x": np.ones((2, 8), np.float32)}


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `wgpu-ep` in this process, whose shaders are compiled already."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["wgpu-ep", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        output = capsys.readouterr()
        assert ended.value.code == status, output
        return output.err if status == 2 else output.out

    return run


def saved(path, operator):
    onnx.save(make_model(node(operator, ["x"]), X), path)
    return path


def test_contenders_take_turns_and_each_comes_first():
    order = []
    turns = {name: lambda name=name: order.append(name) or [0.001, 0.003] for name in "abc"}
    timings = timing.interleave(turns, 3)
    assert "".join(order) == "abcbcacab"
    assert timings["b"] == timing.Timing(2.0, 1.0, 3.0, 6) and timings["b"].spread == 1


@needs_webgpu_peer
def test_a_seeded_model_beside_its_peers(command, tmp_path):
    plot, trace = tmp_path / "plot.png", tmp_path / "trace.json"
    peer_list = "cpu,webgpu,webgpu-float16"
    arguments = "--shapes", "2x12", "--peers", peer_list, "--plot", plot, "--trace", trace
    report = json.loads(command("bench", "tiny-bert", *arguments, "--profile", "--json", *SHORT))
    ours, _, same_file, half = report["contenders"]
    assert (ours["name"], half["name"]) == ("wgpu-ep, qattention", "ORT WebGPU, float16")
    assert "2 QAttention" in same_file["placement"] and half["placement"].startswith("all ")
    (shape,) = report["shapes"]
    medians = [row["timing"]["median_ms"] for row in shape["rows"]]
    assert [row["ratio"] for row in shape["rows"]] == [each / medians[0] for each in medians]
    assert all(row["check"]["passed"] for row in shape["rows"])
    memory = shape["memory"]
    assert memory["peak"] == memory["weights"] + memory["pool"] + memory["staging"]
    assert memory["pool"] >= memory["live_activations"] >= 4 * 2 * 12 * 256
    assert sorted(report["new_lengths"]["lengths"]) == list(range(2, 12))
    assert report["run_model_extra_ms"] is not None
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert "attend" in {event.get("cat") for event in json.loads(trace.read_text())}


def test_further_files_join_the_run_and_one_that_fails_does_not_end_it(command, tmp_path):
    first = saved(tmp_path / "[bold]$a_$.onnx", "Relu")
    refused = saved(tmp_path / "refused.onnx", "Unique")
    others = "--also", saved(tmp_path / "b.onnx", "Neg"), "--also", refused
    sizes = "--batch", "1,2", "--length", "3,5"
    out = command("bench", first, *others, *sizes, "--peers", "cpu", *SHORT)
    for shape in ("1x3", "1x5", "2x3", "2x5"):
        assert f"\n{shape}    wgpu-ep, [bold]$a_$.onnx" in out
    assert out.count("wgpu-ep, b.onnx") == out.count("CPU, refused.onnx") == 5
    assert out.count("wgpu-ep, refused.onnx") == 1 and "Unique" in out
    assert "lengths never seen" in out and "run_model over session.run" in out


def test_fixed_axes_are_timed_once_and_shown_as_they_are(command, tmp_path):
    model = make_model(node("Relu", ["x"]), X)
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", 1, (2, 8)))
    onnx.save(model, tmp_path / "m.onnx")
    report = json.loads(command("bench", tmp_path / "m.onnx", "--peers", "none", "--json", *SHORT))
    assert [each["shape"] for each in report["shapes"]] == ["2x8"]
    assert report["new_lengths"] is None


@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_wrong_result_is_not_timed(factor, command, tmp_path, monkeypatch):
    run = InferenceSession.run
    monkeypatch.setattr(InferenceSession, "run", lambda *given: [run(*given)[0] * factor])
    arguments = "bench", saved(tmp_path / "m.onnx", "Relu"), "--peers", "cpu", "--no-overheads"
    assert "WRONG" in command(*arguments, *SHORT, status=1)
    ours, theirs = json.loads(command(*arguments, *SHORT, "--json", status=1))["shapes"][0]["rows"]
    assert ours["timing"] is None and theirs["timing"] and theirs["ratio"] is None


def test_only_a_peer_may_be_inexact(tmp_path):
    reference = Reference(saved(tmp_path / "m.onnx", "Relu"))
    near, far, exact = ([X["x"] * factor] for factor in (1.01, 1.1, 1))
    lenient = reference.check(near, exact, ours=False)
    assert lenient.passed and lenient.inexact
    assert not reference.check(near, exact, ours=True).passed
    assert not reference.check(far, exact, ours=False).passed
    assert not reference.check(exact, exact, ours=False).inexact


def test_the_reference_is_corrected_on_a_cpu_that_saturates(monkeypatch):
    path = models.seeded("tiny-bert")
    feeds = make_inputs(Reference(path).model, {"sequence": 4}, 0)
    unsigned = Reference(models.seeded("tiny-bert", "qattention-uint8")).run(feeds)
    monkeypatch.setattr(corrections, "reference_saturates", lambda: True)
    reference = Reference(path)
    assert any("unsigned" in name for n in reference._corrected().graph.node for name in n.input)
    assert relative_error(reference.run(feeds)[0], unsigned[0]) < 0.02


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.onnx"], "absent.onnx is neither a file nor one of bert-base"),
        (["tiny-bert", "--shapes", "1x"], "--shapes is '1x'"),
        (["tiny-bert", "--batch", "0"], "--batch is '0'"),
        (["tiny-bert", "--peers", "gpu"], "give a list from cpu, webgpu"),
        (["tiny-bert", "--form", "q4"], "has no form 'q4'"),
        (["tiny-bert", "--runtime", "metal"], "option runtime is 'metal'"),
        (["tiny-bert", "--plot", "plot.txt"], "plot"),
        (["tiny-bert", "--peers", "none", "--length", "600"], "512"),
        (["tiny-gpt2", "--peers", "torch"], "peer torch: it runs the seeded encoders only"),
        ([__file__, "--peers", "webgpu-float16"], "it needs a seeded model"),
        ([__file__, "--peers", "none"], "not a valid ONNX model"),
        ([__file__, "--trace", __file__], "would overwrite the model"),
        (["generate", "tiny-bert", "--peers", "none"], "a decoder needs"),
        (["matmul", "--shapes", "8x8"], "--shapes is '8x8'"),
        (["matmul", "--shapes", "99999x99999x8"], "past the limit"),
        (["matmul", "--shapes", "2x8x8", "--weights", "q4"], "multiple of 32"),
        (["attention", "--kv-heads", "5"], "cannot share 5"),
    ],
)
def test_bad_usage_names_its_cause(command, arguments, cause):
    assert cause in command("bench", *arguments, status=2)


@pytest.mark.parametrize("name", ["wgpu", "matrix"])
def test_the_sweeps_time_the_kernels_of_a_real_session(name):
    session = open_session(models.seeded("tiny-bert"), DEVICES[name])
    feeds = make_inputs(session.loaded.model, {"batch": 2, "sequence": 12}, 0)
    graph = session.loaded.model.graph
    checked = session.feeds.check(feeds)
    plan = session.program.planner.plan(list(checked), list(checked.values()), graph.outputs)
    real = {each.stage: each.step for each in plan.dispatches}
    cases = {
        "project": matmul_case(24, 192, 64),
        "attend": attention_case("encode", 2, 12, 32, 2, 2),
    }
    for stage, case in cases.items():
        row = time_case(case, session.options, 1)
        assert row.kernels == [real[stage].kernel]
        assert row.tops == pytest.approx(case.operations / row.timing.median_ms / 1e9)
    assert real["project"].kernel.startswith(DEVICES[name]["kernel"])


def test_the_matmul_sweep_covers_each_type_of_weight(command):
    arguments = "bench", "matmul", "--shapes", "3x40x64", "--weights", "int8,q8,q4,float32", *SHORT
    rows = json.loads(command(*arguments, "--json"))["rows"]
    assert [row["settings"]["weights"] for row in rows] == ["int8", "q8", "q4", "float32"]
    assert len({tuple(row["kernels"]) for row in rows}) == 4
    assert rows[0]["digest"] in command(*arguments)


def test_the_attention_sweep_covers_each_phase(command):
    sizes = "--batch", "3", "--length", "20", "--head-size", "32", "--heads", "2"
    rows = json.loads(command("bench", "attention", *sizes, "--json", *SHORT))["rows"]
    phases = [(row["settings"]["phase"], row["settings"]["queries"]) for row in rows]
    assert phases == [("encode", 20), ("prefill", 20), ("verify", 4), ("decode", 1)]
    assert all(kernel.startswith("attend") for row in rows for kernel in row["kernels"])
    assert all(row["tops"] > 0 for row in rows)


def test_causal_work_leaves_out_the_hidden_keys():
    work = [attention_case(phase, 1, 6, 8, 1, 1).operations for phase in ("encode", "verify")]
    assert work == [4 * 8 * 6 * 6, 4 * 8 * (3 + 4 + 5 + 6)]


def test_a_kernel_that_is_wrong_is_not_timed():
    case = matmul_case(3, 40, 64)
    off_by_one = dataclasses.replace(
        case, sample=lambda y: case.sample(y + np.eye(3, 40, dtype=int))
    )
    row = time_case(off_by_one, Options(), 1)
    assert row.is_wrong and row.tops is None


def test_generation_beside_its_peers(command, tmp_path):
    peer_list = "cpu,webgpu-float32" if peers.has_webgpu() else "cpu"
    arguments = "bench", "generate", "tiny-gpt2", "--prompt", "12", "--steps", "3", *SHORT
    report = json.loads(command(*arguments, "--peers", peer_list, "--json"))
    assert [row["decode"]["calls"] for row in report["rows"]] == [3] * (2 + peers.has_webgpu())
    assert all(row["check"]["passed"] and row["prefill_ratio"] for row in report["rows"])
    assert not any("Attention" in (each["placement"] or "") for each in report["contenders"])
    logits_bytes = 4 * 256
    assert all(0 <= count - logits_bytes <= 16 for count in report["step_costs"]["downloaded"])
    out = command(*arguments, "--peers", "none", "--profile", "--trace", tmp_path / "trace.json")
    assert "tokens/s" in out and "present-state" in out.partition("Profile of the last step")[2]


@pytest.mark.parametrize("name", ["tiny-gpt2", "tiny-llama"])
@pytest.mark.parametrize(("form", "bound"), [("float32", 1e-5), ("float16", 1e-2)])
def test_a_decoders_peer_form_is_the_same_model(name, form, bound):
    paths = peer_form(name, form, silent), models.seeded(name, "float32")
    decoders = [Decoder(peers.open_cpu(path), "cpu") for path in paths]
    for tokens in ([[5, 9, 200]], [[7]], [[31]]):
        assert relative_error(*(decoder.step(tokens) for decoder in decoders)) < bound


def test_a_default_tile_stays_unless_another_is_clearly_faster():
    assert tuner.Contest(1, "usual", {"other": 0.98, "usual": 1.0}).winner == "usual"
    assert tuner.Contest(1, "usual", {"other": 0.9, "usual": 1.0}).winner == "other"


@pytest.fixture
def own_tuning(monkeypatch, tmp_path):
    """An empty folder for tuning results, and two tiles to choose from."""
    device = devices.open_device(Options())
    monkeypatch.setattr("wgpu_ep.tuning.cache_directory", lambda: tmp_path)
    tiles = candidates(device.target)[:2]
    monkeypatch.setattr(tuner, "candidates", lambda target: tiles)
    for name in ("SOFTWARE", "HARDWARE"):
        small = dataclasses.replace(getattr(sweeps, name), tuned_rows=(16,), tuned_width=64)
        monkeypatch.setattr(sweeps, name, small)
    return device, [tile.name for tile in tiles]


def test_the_winner_of_tune_is_used_by_the_next_device(command, own_tuning, monkeypatch):
    device, names = own_tuning
    case = matmul_case(16, 256, 64)
    before = Trial(case, Options(), {})
    other = next(name for name in names if name not in before.kernels)
    monkeypatch.setattr(Trial, "turn", lambda trial: [1.0 if other in trial.kernels else 2.0])
    assert other in command("tune", "--no-save", *SHORT)
    assert load_tuning(device.adapter, device.kernel) == {}

    command("tune", *SHORT)
    assert load_tuning(device.adapter, device.kernel) == {size_class(16): other}
    monkeypatch.setattr(devices, "_open_devices", {})
    after = Trial(case, Options())
    assert (after.kernels, after.digest) == ([other], before.digest)
    assert load_tuning(dataclasses.replace(device.adapter, driver="newer"), device.kernel) == {}

    command("tune", "--reset")
    assert load_tuning(device.adapter, device.kernel) == {}


@pytest.mark.parametrize("damage", [b"", b'{"matmul', b"3", b"\xff"])
def test_a_damaged_tuning_file_gives_the_defaults(own_tuning, damage):
    device, _ = own_tuning
    save_tuning(device.adapter, device.kernel, {"matmul 1": "any"}).write_bytes(damage)
    assert load_tuning(device.adapter, device.kernel) == {}
