"""`wgpu-ep compare`, `inspect` and `run`."""

import json
import shutil
import sys
import warnings

import numpy as np
import onnx
import planting
import pytest
from support import make_model, node

from wgpu_ep.cli import main
from wgpu_ep.models import seeded

X = np.arange(4, dtype=np.float32).reshape(2, 2)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command in a folder that holds bert.onnx, and gives (status, stdout, stderr)."""
    shutil.copy(seeded("tiny-bert"), tmp_path / "bert.onnx")
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["wgpu-ep", *line.split()])
        with pytest.raises(SystemExit) as stop, warnings.catch_warnings():
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def save(nodes, **arguments):
    onnx.save(make_model(nodes, {"x": X}, **arguments), "small.onnx")
    np.savez("x.npz", x=X)


def test_compare_needs_only_a_model_and_stays_plain_in_a_pipe(command):
    status, out, err = command("compare bert.onnx")
    assert status == 0 and out.startswith("AGREES")
    assert "last_hidden_state" in out and "floor" in out and "Checking 44 nodes" in err
    assert "\x1b" not in out + err


def test_compare_leads_with_the_fault_and_writes_files_that_repeat_it(
    command, monkeypatch, tmp_path
):
    planting.plant(monkeypatch, "QAttention", "layer1.attention", planting.scale_off)
    status, out, _ = command("compare bert.onnx --html page.html --save-failure failure")
    assert status == 1 and out.startswith("MISMATCH at node 'layer1.attention' (QAttention)")
    assert "attend" in out and "worst element" in out
    assert "<svg" in (tmp_path / "page.html").read_text(encoding="utf-8")
    status, out, _ = command("compare failure/model.onnx --inputs failure/test_data_set_0 --json")
    assert status == 1 and json.loads(out)["fault"]["node"] == "layer1.attention"
    assert command("compare bert.onnx --rtol 0.01")[0] == 0


def test_compare_takes_sizes(command):
    status, out, _ = command("compare bert.onnx --dim batch=3 --dim sequence=21 --seed 7 --json")
    assert status == 0 and json.loads(out)["inputs"]["input_ids"] == [3, 21]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare absent.onnx", "cannot read absent.onnx"),
        ("inspect x.npz", "not a valid ONNX model"),
        ("compare bert.onnx --dim batch", "such as batch=4"),
        ("compare bert.onnx --dim bach=2", "no dimension 'bach'"),
        ("compare bert.onnx --dim sequence=513", "512"),
        ("compare bert.onnx --dim batch=0", "empty"),
        ("compare bert.onnx --seed -1", "seed"),
        ("compare bert.onnx --rtol -1", "rtol"),
        ("compare bert.onnx --html bert.onnx", "would overwrite the model"),
        ("compare bert.onnx --inputs x.npz", "input 'input_ids' is missing"),
        ("run bert.onnx --inputs x.npz --dim batch=1", "only one of"),
        ("run bert.onnx --text hello", "--tokenizer"),
        ("run bert.onnx --adapter none-such", "none-such"),
        ("run bert.onnx --save absent/out.npz", "absent"),
    ],
)
def test_bad_usage_exits_with_2_and_names_the_cause(line, message, command):
    np.savez("x.npz", x=X)
    status, _, err = command(line)
    assert status == 2 and message in err


@pytest.mark.parametrize("name", ["compare", "inspect", "run"])
def test_names_reach_the_terminal_as_text(name, command):
    odd = "[/bold]\x1b[2J"
    save(node("Relu", ["x"], [odd], name=odd))
    status, out, _ = command(f"{name} small.onnx --inputs x.npz")
    assert status == 0 and "\x1b" not in out and "[/bold]\\x1b[2J" in out


def test_inspect_shows_fusions_passes_and_memory(command):
    plan = json.loads(command("inspect bert.onnx --json")[1])
    assert {"operator": "com.microsoft.QAttention", "nodes": 2, "refusal": None} in plan[
        "operators"
    ]
    assert plan["placement"] == [{"provider": "GPU", "nodes": 44, "refused": {}}]
    assert any({"MatMulInteger", "BiasGelu"} <= set(each["operators"]) for each in plan["fusions"])
    assert all(min(each["grid"]) > 0 for each in plan["passes"])
    memory = plan["memory"]
    assert memory["weights"] >= 2 * 12 * 64 * 64
    assert memory["peak"] > memory["scratch"] >= memory["live"] >= 2 * 32 * 256 * 4

    status, out, _ = command("inspect bert.onnx")
    assert status == 0 and all(each["kernel"] in out for each in plan["passes"])
    unfused = json.loads(command("inspect bert.onnx --no-fusion --json")[1])
    assert not unfused["fusions"] and len(unfused["passes"]) > len(plan["passes"])


def test_nodes_on_the_cpu_are_shown(command):
    save([node("Relu", ["x"], ["a"]), node("Det", ["a"], name="determinant")])
    out = command("inspect small.onnx --inputs x.npz")[1]
    assert out.splitlines()[1].split() == ["Det", "1", "no"]
    assert "1 on the GPU, then 1 on the CPU" in out
    assert "determinant" in command("compare small.onnx --inputs x.npz")[1]
    assert "determinant" in command("run small.onnx --inputs x.npz")[2]
    assert command("run small.onnx --inputs x.npz --no-fallback")[0] == 2


def test_inspect_lists_the_operators_of_a_model_that_cannot_run(command):
    save(node("Unheard", ["x"], domain="com.microsoft"))
    status, out, err = command("inspect small.onnx")
    assert status == 2 and "com.microsoft.Unheard" in out and "Unheard" in err


def test_run_previews_saves_and_profiles(command, tmp_path):
    save([node("Relu", ["x"], ["file"]), node("Add", ["x", "x"])], outputs=["file", "y"])
    status, out, _ = command(
        "run small.onnx --inputs x.npz --save out.npz --profile --trace t.json"
    )
    assert status == 0 and "float32  [2, 2]  0 2 4 6" in out and "Profile on" in out
    with np.load("out.npz") as saved:
        np.testing.assert_equal(dict(saved), {"file": X, "y": 2 * X})
    assert json.loads((tmp_path / "t.json").read_bytes())
