"""ONNX's node tests, from the installed package, with CPU fallback off."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from support import kernels, make_model, node

import wgpu_ep
from wgpu_ep import backend, operator_page, registry

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def run_case(case):
    """Whether the GPU had work to do."""
    prepared = backend.prepare(case.model)
    with prepared.session as session:
        for inputs, outputs in case.data_sets:
            results = prepared.run([as_array(value) for value in inputs])
            for actual, expected in zip(results, map(as_array, outputs), strict=True):
                if actual.dtype.kind == "f":
                    np.testing.assert_allclose(actual, expected, case.rtol, case.atol, strict=True)
                else:
                    np.testing.assert_array_equal(actual, expected, strict=True)
        return bool(kernels(session))


def test_every_node_case_passes_or_is_refused():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    on_gpu, failures = [], []
    for case in cases:
        try:
            on_gpu.append(run_case(case))
        except (AssertionError, wgpu_ep.DeviceError) as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:200]}")
        except wgpu_ep.WgpuEpError:
            continue
    print(f"{len(on_gpu)} of {len(cases)} cases pass, {sum(on_gpu)} of them with GPU work")
    assert not failures, "\n".join(failures)
    assert len(on_gpu) >= 1500
    assert sum(on_gpu) >= 1000


def test_the_operator_page_is_current():
    page = PAGE.read_text(encoding="utf-8")
    assert page == operator_page.updated(page), operator_page.MARKER


def test_listed_operators_run_at_every_opset_from_11():
    listed = [name for domain, name in registry.OPERATORS if domain == ""]
    gaps = [
        (name, opset)
        for name in listed
        for opset in range(11, onnx.defs.onnx_opset_version() + 1)
        if onnx.defs.has(name, opset, "") and registry.find("", name, opset) is None
    ]
    assert not gaps


def test_the_backend_takes_lists_dicts_and_one_array():
    x = np.float32([-1, 2])
    model = make_model(node("Relu", ["x"]), {"x": x})
    prepared = backend.prepare(model, fusion="off")
    assert prepared.session.options.fusion == "off"
    for inputs in ([x], {"x": x}, x):
        assert prepared.run(inputs)["y"].tolist() == [0, 2]
    assert backend.run_model(model, [x])[0].tolist() == [0, 2]
    assert backend.run_node(node("Sub", ["a", "b"]), [x, 3 * x])[0].tolist() == [2, -4]
    with pytest.raises(wgpu_ep.InputError, match=r"2 inputs .* \['x'\]"):
        prepared.run([x, x])


def test_the_backend_says_what_it_cannot_run():
    feeds = {"x": np.eye(2, dtype=np.float32)}
    known, unknown = (make_model(node(name, ["x"]), feeds) for name in ("Relu", "Det"))
    assert backend.is_compatible(known)
    assert not backend.is_compatible(unknown)
    assert not backend.is_compatible(known, "CUDA")
    with pytest.raises(wgpu_ep.UnsupportedError, match="Det"):
        backend.prepare(unknown)
    with pytest.raises(wgpu_ep.DeviceError, match="CUDA"):
        backend.prepare(known, "CUDA")
