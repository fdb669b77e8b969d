"""`wgpu_ep.compare` names the node at fault, and raises no alarm on a correct model."""

import dataclasses
import json
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import planting
import pytest
from onnx import helper
from support import make_model, node, reference

import wgpu_ep
from wgpu_ep.graph.load import load_model
from wgpu_ep.models import pretrained, seeded
from wgpu_ep.parity import corrections
from wgpu_ep.parity.inputs import make_test_inputs
from wgpu_ep.parity.reference import Reference
from wgpu_ep.plan import buffers, fusion

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((4, 64), np.float32)

PLANTED = {
    "epsilon": ("SkipLayerNormalization", "layer1.attention_output.norm", planting.large_epsilon),
    "embedding-epsilon": ("QEmbedLayerNormalization", "embeddings", planting.large_epsilon),
    "tanh-gelu": ("BiasGelu", "layer1.expand.activation", planting.tanh_gelu),
    "scale": ("QAttention", "layer1.attention", planting.scale_off),
    "zero-point": ("MatMulInteger", "layer1.contract", planting.zero_point_off),
    "nan": ("BiasGelu", "layer0.expand.activation", planting.one_nan),
}


def compare(model, inputs=None, **arguments):
    return wgpu_ep.compare(model, inputs, fallback=False, **arguments)


@pytest.fixture(params=["tiny-bert", pytest.param("minilm", marks=pytest.mark.hub)])
def bert(request):
    return (pretrained if request.param == "minilm" else seeded)(request.param)


@pytest.mark.parametrize(
    ("name", "form", "outputs"),
    [
        ("tiny-bert", None, 1),
        ("tiny-bert", "float16", 1),
        ("tiny-gpt2", None, 3),
        ("tiny-llama", "q4", 5),
    ],
)
def test_a_correct_model_agrees_at_every_node_and_output(name, form, outputs):
    report = compare(seeded(name, form))
    assert report.passed, report
    assert report.covered == len(report.graph)
    assert len(report.outputs) == outputs and report.probes >= 8
    assert any(len(check.group) > 1 for check in report.nodes), "the fused plan was not checked"


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_found_at_its_node_alone(bert, fault, monkeypatch):
    operator, name, wrong = PLANTED[fault]
    planting.plant(monkeypatch, operator, name, wrong)
    report = compare(bert)
    assert not report.passed and not report.only_fused
    assert (report.fault.node, report.fault.operator) == (name, operator)
    assert report.fault.passes and report.fault.distance.worst is not None
    assert sum(not check.agrees for check in report.nodes) == 1


def test_a_buffer_reused_too_early_is_found(bert, monkeypatch):
    last_uses = buffers.last_uses

    def forget_the_residual(steps):
        """The embeddings are read by a quantizer, and much later by the first skip connection."""
        return last_uses(steps) | {steps[0].out.storage: 1}

    monkeypatch.setattr(buffers, "last_uses", forget_the_residual)
    report = compare(bert)
    assert report.fault.node == "layer0.attention_output.norm"
    assert "reads 'embeddings' after pass" in report.fault.distance.problem


def test_a_fault_of_fusion_is_told_from_a_fault_of_a_node(monkeypatch):
    merge = fusion._Passes._merge

    def merge_wrongly(self, first, second, step, *others, **named):
        if hasattr(step, "value"):
            step = step.changed(value=step.value * 1.001)
        merge(self, first, second, step, *others, **named)

    monkeypatch.setattr(fusion._Passes, "_merge", merge_wrongly)
    nodes = [node("Neg", ["x"], ["a"], name="first"), node("Relu", ["a"], name="second")]
    report = compare(make_model(nodes, {"x": X}), {"x": X})
    assert report.only_fused
    assert [report.graph[at].name for at in report.fault.group] == ["first", "second"]


def test_a_wrong_published_range_is_found_although_the_quantizer_never_sees_it(monkeypatch):
    record = wgpu_ep.gpu.replay.Replay.record

    def record_after_a_stale_range(self, encoder, start, stop):
        step = self.plan.dispatches[start].step
        if getattr(step, "range", None) and start > 0:
            self.write(step.range.storage, np.array([1000, 0], np.float32).view(np.uint32))
        record(self, encoder, start, stop)

    monkeypatch.setattr(wgpu_ep.gpu.replay.Replay, "record", record_after_a_stale_range)
    report = compare(seeded("tiny-bert"))
    assert "publishes the range" in report.fault.distance.problem


def test_a_wrong_view_is_found(monkeypatch):
    def untransposed(lower, graph, x, **attributes):
        return x

    planting.plant(monkeypatch, "Transpose", "turn", untransposed)
    feeds = {"x": X[:, :4].copy()}
    nodes = [node("Relu", ["x"], ["a"]), node("Transpose", ["a"], ["b"], name="turn")]
    report = compare(make_model([*nodes, node("Neg", ["b"])], feeds), feeds)
    assert report.fault.node == "turn"


def test_a_fault_in_wiring_fails_the_output_although_every_node_agrees(monkeypatch):
    finish = wgpu_ep.gpu.replay.Replay.finish
    monkeypatch.setattr(
        wgpu_ep.gpu.replay.Replay, "finish", lambda *given: [a[::-1] for a in finish(*given)]
    )
    report = compare(seeded("tiny-bert"))
    assert report.fault is None and not report.passed
    assert report.outputs[0].distance.relative_l2 > 2 * report.outputs[0].floor > 0
    assert "although every node agrees" in report.verdict


@pytest.mark.parametrize(("moved", "agrees"), [(1.5, True), (1.25, False)])
def test_a_quantizer_may_be_off_by_one_only_at_a_tie(moved, agrees, monkeypatch):
    def rounds_one_down(lower, graph, x, *others):
        lowered = planting.select(x.at().equals(moved), x.at() - 0.8, x.at())
        return lower(graph, graph.map(x.dtype, x.shape, lowered), *others)

    planting.plant(monkeypatch, "QuantizeLinear", None, rounds_one_down)
    feeds = {"x": np.array([0.25, 1.25, 1.5, 7.0], np.float32)}
    constants = {"scale": np.float32(1), "zero": np.uint8(3)}
    model = make_model(node("QuantizeLinear", ["x", "scale", "zero"]), feeds, constants)
    (check,) = compare(model, feeds).nodes
    assert (check.agrees, check.ties, check.distance.differing) == (agrees, int(agrees), 1)


def test_rows_that_are_wholly_masked_raise_no_alarm():
    path = seeded("tiny-gpt2")
    feeds = make_test_inputs(load_model(path).model, {"past": 0, "batch": 8}, 0)
    feeds["attention_mask"][:, :24] = 0
    report = compare(path, feeds)
    assert report.passed, report


def test_a_limit_is_widened_only_where_onnxruntime_itself_is_that_noisy(monkeypatch):
    def two_ulp_off(lower, graph, x):
        right = lower(graph, x)
        return graph.map(x.dtype, x.shape, right.at() * (1 + 2**-23))

    planting.plant(monkeypatch, "Abs", None, two_ulp_off)
    feeds = {"x": 1.5 + X / 10000}
    nodes = [node("Abs", ["x"], ["a"]), node("Sub", ["a", "mean"])]
    model = make_model(nodes, feeds, {"mean": np.float32(1.5)})
    (check,) = compare(model, feeds).nodes
    assert check.agrees and check.sensitive and check.distance.relative_l2 > 1e-4
    assert not compare(model, feeds, rtol=1e-5).passed


def test_tolerances_can_be_given(monkeypatch):
    planting.plant(monkeypatch, *PLANTED["tanh-gelu"])
    assert compare(seeded("tiny-bert"), rtol=1e-3).passed
    assert compare(seeded("tiny-bert"), atol=1e-3).passed
    with pytest.raises(wgpu_ep.InputError, match="rtol is nan"):
        compare(seeded("tiny-bert"), rtol=float("nan"))


@pytest.mark.parametrize("taken", [True, False])
def test_the_nodes_inside_the_branch_of_an_if_are_checked(taken, monkeypatch):
    def branch(name):
        nodes = [node("Relu", ["x"], ["a"], name=name), node("Add", ["a", "x"], ["b"])]
        return helper.make_graph(nodes, name, [], [onnx.ValueInfoProto(name="b")])

    planting.plant(monkeypatch, "Relu", None, planting.one_nan)
    feeds = {"x": X, "flag": np.array(not taken)}
    choice = node("If", ["taken"], then_branch=branch("then"), else_branch=branch("else"))
    report = compare(make_model([node("Not", ["flag"], ["taken"]), choice], feeds), feeds)
    assert report.fault.node == ("then" if taken else "else")


def test_nodes_around_a_cpu_partition_are_checked(monkeypatch):
    feeds = {"x": X[:, :4].copy()}
    nodes = [
        node("Neg", ["x"], ["a"]),
        node("Det", ["a"], ["b"], name="determinant"),
        node("Abs", ["b"], name="after"),
    ]
    model = make_model(nodes, feeds)
    with pytest.raises(wgpu_ep.UnsupportedError, match="Det"):
        compare(model, feeds)
    with pytest.warns(wgpu_ep.FallbackWarning):
        report = wgpu_ep.compare(model, feeds)
    assert report.passed and report.on_cpu == ["determinant"] and report.covered == 2
    assert "ran on the CPU" in report.verdict


def test_outputs_that_are_not_numbers_are_left_out_with_a_note():
    nodes = [
        node("Neg", ["x"], ["a"]),
        node("SplitToSequence", ["a"], ["rows"]),
        node("Cast", ["a"], ["text"], to=onnx.TensorProto.STRING),
    ]
    with pytest.warns(wgpu_ep.FallbackWarning):
        report = wgpu_ep.compare(make_model(nodes, {"x": X}, outputs=["a", "rows", "text"]))
    assert report.passed and [output.name for output in report.outputs] == ["a"]
    assert report.notes[0].endswith("rows, text")


def test_a_saved_failure_shows_the_fault_by_itself(monkeypatch, tmp_path):
    planting.plant(monkeypatch, *PLANTED["scale"])
    compare(seeded("tiny-bert")).save_failure(tmp_path)
    model = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(model)
    assert [each.name for each in model.graph.node] == ["layer1.attention"]
    saved = [onnx.load_tensor(file) for file in sorted(tmp_path.glob("test_data_set_0/*.pb"))]
    *inputs, (_, output) = [(each.name, onnx.numpy_helper.to_array(each)) for each in saved]
    if not corrections.reference_saturates():
        np.testing.assert_array_equal(reference(model, dict(inputs))[0], output)
    assert compare(model, dict(inputs)).fault.node == "layer1.attention"
    monkeypatch.undo()
    assert compare(model, dict(inputs)).passed


def test_json_is_strict_and_the_page_escapes_names(monkeypatch):
    name = '<script>alert("x")</script>'
    planting.plant(monkeypatch, "Relu", name, planting.one_nan)
    report = compare(make_model(node("Relu", ["x"], [name], name=name), {"x": X}), {"x": X})
    data = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert (data["passed"], data["fault"]["node"]) == (False, name)
    assert data["fault"]["distance"]["worst"]["actual"] == "NaN"
    page = report.to_html()
    assert "<script" not in page and "&lt;script&gt;" in page and "http" not in page
    assert page.count("<rect") == 1
    assert "MISMATCH" not in dataclasses.replace(report, fault=None, outputs=[]).to_html()


@pytest.mark.parametrize("zero_point", [[], ["a_zero", "b_zero"]])
def test_unsigned_weights_give_the_exact_product(zero_point, monkeypatch):
    monkeypatch.setattr(corrections, "reference_saturates", lambda: True)
    feeds = {"a": RANDOM.integers(200, 256, (3, 32), np.uint8)}
    constants = {
        "b": RANDOM.integers(-128, 128, (32, 5), np.int8),
        "a_zero": np.uint8(7),
        "b_zero": np.arange(-2, 3, dtype=np.int8),
    }
    model = make_model(node("MatMulInteger", ["a", "b", *zero_point]), feeds, constants)
    corrected = Reference(load_model(model), feeds)
    a_zero, b_zero = (constants[name] for name in zero_point) if zero_point else (0, 0)
    exact = (feeds["a"].astype(int) - a_zero) @ (constants["b"].astype(int) - b_zero)
    np.testing.assert_array_equal(corrected.values["y"], exact)
    assert corrected.notes == [corrections.SATURATION_NOTE]


def test_a_model_agrees_with_a_reference_that_was_given_unsigned_weights(monkeypatch):
    monkeypatch.setattr(corrections, "reference_saturates", lambda: True)
    report = compare(seeded("tiny-gpt2"))
    assert report.passed and report.notes == [corrections.SATURATION_NOTE]


def python(*arguments, under=()):
    command = [*under, sys.executable, "-c", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("valgrind"), reason="needs valgrind on x86"
)
def test_the_verdict_is_right_on_a_cpu_without_vnni():
    script = """if True:
        import sys, wgpu_ep
        from wgpu_ep.parity import corrections
        report = wgpu_ep.compare(sys.argv[1], dims={"sequence": 8})
        print(report.passed, report.notes == [corrections.SATURATION_NOTE])
        corrections.reference_saturates = lambda: False
        print(wgpu_ep.compare(sys.argv[1], dims={"sequence": 8}).passed)
    """
    printed = python(script, seeded("tiny-bert"), under=["valgrind", "--tool=none"])
    assert printed.split() == ["True", "True", "False"]


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", ["minilm", "sst2", "distilgpt2"])
@pytest.mark.parametrize("seed", range(20))
def test_no_false_alarm(name, seed):
    """Two in three are padded batches."""
    dims = {"batch": 1 + seed % 3, "sequence": (9, 24, 40, 128)[seed % 4], "past": seed % 5 * 3}
    report = compare(pretrained(name), dims=dims, seed=seed)
    assert report.passed, report
    assert not any(check.sensitive for check in report.nodes)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_bert_base_compares_in_under_2_gib():
    script = """if True:
        import pathlib, sys, wgpu_ep
        assert wgpu_ep.compare(sys.argv[1], dims={"batch": 1, "sequence": 128}).passed
        print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    """
    assert int(python(script, pretrained("bert-base"))) < 2 * 2**20


def test_work_grows_linearly_with_the_number_of_nodes():
    def calls(layers):
        """Function calls stand in for time, which a shared machine does not measure well."""
        nodes = []
        for at in range(layers):
            nodes.append(node("Softmax", [f"x{at}"], [f"s{at}"]))
            nodes.append(node("Add", [f"s{at}", f"x{at}"], [f"x{at + 1}"]))
        count = 0

        def profile(*_):
            nonlocal count
            count += 1

        sys.setprofile(profile)
        try:
            assert compare(make_model(nodes, {"x0": X}), {"x0": X}).passed
        finally:
            sys.setprofile(None)
        return count

    calls(2)  # compiles the shaders
    assert calls(160) < 4.4 * calls(40)
