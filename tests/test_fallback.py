"""The provider's contract: what the GPU cannot run goes to onnxruntime, or is an error."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import assert_matches, kernels, make_model, node, reference

import wgpu_ep
from wgpu_ep.options import CPU_PROVIDER, PROVIDER

pytestmark = pytest.mark.filterwarnings("error::wgpu_ep.FallbackWarning")

RANDOM = np.random.default_rng(0)
X = {"x": RANDOM.standard_normal((2, 3, 3), np.float32)}


def open_with_warning(model, naming):
    with pytest.warns(wgpu_ep.FallbackWarning, match=naming) as caught:
        session = wgpu_ep.InferenceSession(model)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    return session


def placement(session):
    return [
        ("gpu" if part.provider == PROVIDER else "cpu", [b.source.op_type for b in part.nodes])
        for part in session.partitions
    ]


def inverse(source, result):
    return node("Inverse", [source], [result], domain="com.microsoft")


def test_supported_model_is_one_partition_with_no_warning():
    session = wgpu_ep.InferenceSession(make_model(node("Relu", ["x"]), X))
    assert placement(session) == [("gpu", ["Relu"])]
    assert session.get_providers() == [PROVIDER]


def test_interleaved_branches_share_partitions():
    nodes = [
        node("Tanh", ["x"], ["a"]),
        node("Det", ["a"], ["b"]),
        node("Relu", ["b"], ["c"]),
        node("Add", ["x", "x"], ["d"]),
        inverse("d", "e"),
        node("Det", ["e"], ["f"]),
        node("Mul", ["c", "f"]),
    ]
    model = make_model(nodes, X)
    session = open_with_warning(model, r"(?s)3 of 7 nodes.*Det.*com.microsoft.Inverse")
    assert placement(session) == [
        ("gpu", ["Tanh", "Add"]),
        ("cpu", ["Det", "Inverse", "Det"]),
        ("gpu", ["Relu", "Mul"]),
    ]
    assert session.get_providers() == [PROVIDER, CPU_PROVIDER]
    for batch in (2, 5):
        feeds = {"x": RANDOM.standard_normal((batch, 3, 3), np.float32)}
        assert_matches(session.run(None, feeds), reference(model, feeds), 1e-4)
    assert all(program.latest.plan.dispatches for program in session.programs)
    with pytest.raises(wgpu_ep.UnsupportedError, match="Det"):
        kernels(session)


def test_cpu_goes_first_when_that_saves_a_partition():
    nodes = [node("Tanh", ["x"], ["a"]), inverse("x", "b"), node("Add", ["a", "b"])]
    session = open_with_warning(make_model(nodes, X), "Inverse")
    assert placement(session) == [("cpu", ["Inverse"]), ("gpu", ["Tanh", "Add"])]


def test_work_on_weights_follows_its_readers():
    nodes = [
        node("Relu", ["w"], ["v"]),
        node("Add", ["x", "v"], ["a"]),
        inverse("a", "b"),
        node("Mul", ["b", "v"]),
    ]
    model = make_model(nodes, X, {"w": RANDOM.standard_normal(3, np.float32)})
    session = open_with_warning(model, "Inverse")
    assert [value.name for value in session.partitions[-1].inputs] == ["b"]
    assert_matches(session.run(None, X), reference(model, X))


def test_only_the_partitions_behind_the_chosen_outputs_run():
    nodes = [node("Tanh", ["x"], ["a"]), node("Det", ["a"], ["b"]), node("Relu", ["b"])]
    weights = {"w": np.arange(3, dtype=np.float32)}
    model = make_model(nodes, X, weights, outputs=["y", "a", "x", "w"])
    for output in model.graph.output[2:]:
        output.type.tensor_type.elem_type = TensorProto.FLOAT
    session = open_with_warning(model, "Det")
    results = session.run(["w", "a", "x"], X)
    assert_matches(results, [weights["w"], np.tanh(X["x"]), X["x"]])
    assert not np.shares_memory(results[2], X["x"])
    assert session.programs[-1].plans_made == 0


def test_stale_inner_shapes_are_not_trusted():
    model = make_model([inverse("x", "a"), node("Relu", ["a"])], X)
    expected = reference(model, X)
    model.graph.value_info.append(helper.make_tensor_value_info("a", TensorProto.FLOAT, [1, 3, 3]))
    assert_matches(open_with_warning(model, "Inverse").run(None, X), expected)


def test_loop_reads_a_value_from_the_gpu():
    def declare(name, element, shape=None):
        return helper.make_tensor_value_info(name, element, shape)

    body = helper.make_graph(
        [node("Add", ["sum", "a"], ["next"]), node("Identity", ["go"], ["again"])],
        "body",
        [
            declare("turn", TensorProto.INT64, []),
            declare("go", TensorProto.BOOL, []),
            declare("sum", TensorProto.FLOAT),
        ],
        [declare("again", TensorProto.BOOL, []), declare("next", TensorProto.FLOAT)],
    )
    nodes = [node("Tanh", ["x"], ["a"]), node("Loop", ["turns", "yes", "x"], body=body)]
    model = make_model(nodes, X, {"turns": np.int64(3), "yes": np.True_})
    session = open_with_warning(model, "Loop")
    assert placement(session) == [("gpu", ["Tanh"]), ("cpu", ["Loop"])]
    assert_matches(session.run(None, X), reference(model, X))


def test_sequences_pass_between_cpu_partitions():
    nodes = [
        node("SequenceConstruct", ["x"], ["one"]),
        inverse("x", "a"),
        node("Relu", ["a"], ["b"]),
        node("SequenceInsert", ["one", "b"], ["two"]),
        node("ConcatFromSequence", ["two"], axis=0),
    ]
    model = make_model(nodes, X)
    assert_matches(open_with_warning(model, "Sequence").run(None, X), reference(model, X))


def test_float64_moves_at_the_first_run_with_one_warning():
    nodes = [
        node("Tanh", ["x"], ["a"]),
        node("Cast", ["a"], ["b"], to=TensorProto.DOUBLE),
        node("Mul", ["b", "b"], ["c"]),
        node("Add", ["c", "b"], ["d"]),
        node("Cast", ["d"], ["e"], to=TensorProto.FLOAT),
        node("Relu", ["e"]),
    ]
    model = make_model(nodes, X)
    session = wgpu_ep.InferenceSession(model)
    with pytest.warns(wgpu_ep.FallbackWarning, match=r"(?s)4 of 6.*Mul.*float64") as caught:
        results = session.run(None, X)
    assert len(caught) == 1
    assert_matches(results, reference(model, X))
    assert [where for where, _ in placement(session)] == ["gpu", "cpu", "gpu"]
    assert_matches(session.run(None, X), results)
    with pytest.raises(wgpu_ep.UnsupportedError, match="float64"):
        wgpu_ep.InferenceSession(model, providers=[PROVIDER]).run(None, X)


def test_a_rewritten_pattern_goes_to_the_cpu_as_it_was_written():
    nodes = [
        node("ReduceMean", ["x"], ["mean"], axes=[-1]),
        node("Sub", ["x", "mean"], ["centred"]),
        node("Pow", ["centred", "two"], ["squares"]),
        node("ReduceMean", ["squares"], ["variance"], axes=[-1]),
        node("Add", ["variance", "epsilon"], ["padded"]),
        node("Sqrt", ["padded"], ["deviation"]),
        node("Div", ["centred", "deviation"], ["normal"]),
        node("Mul", ["normal", "scale"], ["scaled"]),
        node("Add", ["scaled", "scale"]),
    ]
    constants = {"two": np.float32(2), "epsilon": np.float32(1e-5), "scale": np.float32([1, 2, 3])}
    branches = {
        "then_branch": make_model(nodes, {}, constants).graph,
        "else_branch": make_model(node("Neg", ["x"]), {}).graph,
    }
    choice = [
        node("ReduceMax", ["x"], ["most"], keepdims=0),
        node("Greater", ["most", "zero"], ["positive"]),
        node("If", ["positive"], ["z"], **branches),
    ]
    model = make_model(choice, X, {"zero": np.float32(0)})
    session = wgpu_ep.InferenceSession(model)
    assert "wgpu_ep" in {inner.domain for inner in session.loaded.model.graph.all_nodes()}
    with pytest.warns(wgpu_ep.FallbackWarning, match="If"):
        assert_matches(session.run(["z"], X), reference(model, X))
    assert placement(session) == [("gpu", ["ReduceMax", "Greater"]), ("cpu", ["If"])]


def test_a_sequence_input_needs_the_cpu():
    model = make_model(node("Identity", ["x"]), X)
    sequence = helper.make_tensor_sequence_value_info("x", TensorProto.FLOAT, None)
    model.graph.input[0].CopyFrom(sequence)
    feeds = {"x": [X["x"], X["x"][0]]}
    session = wgpu_ep.InferenceSession(model)
    assert session.get_inputs()[0].type == "seq(tensor(float))"
    with pytest.warns(wgpu_ep.FallbackWarning, match="not a tensor"):
        assert_matches(session.run(None, feeds)[0], feeds["x"])
    with pytest.raises(wgpu_ep.UnsupportedError, match="not a tensor"):
        wgpu_ep.InferenceSession(model, providers=[PROVIDER]).run(None, feeds)


def test_without_the_cpu_every_unsupported_operator_is_listed_at_load():
    model = make_model([inverse("x", "a"), node("Det", ["a"], name="last")], X)
    with pytest.raises(wgpu_ep.UnsupportedError, match=r"(?s)Det: node 'last'.*Inverse"):
        wgpu_ep.InferenceSession(model, providers=[PROVIDER])


def test_an_operator_that_nobody_has_is_an_error_at_load():
    with pytest.raises(wgpu_ep.UnsupportedError, match=r"(?s)neither.*Frobnicate"):
        wgpu_ep.InferenceSession(make_model(node("Frobnicate", ["x"]), X))


def test_an_error_on_the_cpu_is_ours_and_the_next_run_is_right(capfd):
    model = make_model(node("Det", ["x"], name="det"), X)
    session = open_with_warning(model, "Det")
    with pytest.raises(wgpu_ep.InputError, match="det"):
        session.run(None, {"x": np.ones((1, 2, 3), np.float32)})
    assert capfd.readouterr().err == ""
    assert_matches(session.run(None, X), reference(model, X))


def test_io_binding_works_across_partitions():
    model = make_model([node("Tanh", ["x"], ["a"]), node("Det", ["a"])], X)
    session = open_with_warning(model, "Det")
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", wgpu_ep.OrtValue.ortvalue_from_numpy(X["x"], "webgpu"))
    binding.bind_output("y", "webgpu")
    session.run_with_iobinding(binding)
    assert_matches(binding.copy_outputs_to_cpu(), reference(model, X), 1e-4)


def test_the_cpu_alone_is_honoured_and_other_accelerators_become_ours():
    model = make_model(node("Relu", ["x"]), X)
    session = wgpu_ep.InferenceSession(model, providers=[CPU_PROVIDER])
    assert session.get_providers() == [CPU_PROVIDER]
    assert_matches(session.run(None, X), reference(model, X))
    with pytest.warns(wgpu_ep.FallbackWarning, match="CUDA"):
        session = wgpu_ep.InferenceSession(model, None, ["CUDAExecutionProvider", CPU_PROVIDER])
    assert session.get_providers() == [PROVIDER]


def test_external_weights_reach_both_providers(tmp_path):
    nodes = [node("Add", ["x", "w"], ["a"]), node("Det", ["a"], ["b"]), node("Mul", ["b", "v"])]
    model = make_model(nodes, X, {"w": np.eye(3, dtype=np.float32), "v": np.float32([2, 3])})
    expected = reference(model, X)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert_matches(open_with_warning(tmp_path / "m.onnx", "Det").run(None, X), expected)


def test_integer_products_on_the_cpu_do_not_saturate():
    """They would on x86 without VNNI, under onnxruntime's default settings."""
    feeds, weights = {"a": np.full((1, 16), 255, np.uint8)}, np.full((16, 1), 127, np.int8)
    constants = {"b": weights, "b_zero": np.int8(0)}
    model = make_model(node("MatMulInteger", ["a", "b", "", "b_zero"]), feeds, constants)
    (product,) = wgpu_ep.InferenceSession(model, providers=[CPU_PROVIDER]).run(None, feeds)
    assert product.item() == 16 * 255 * 127
