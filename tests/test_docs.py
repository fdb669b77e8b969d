"""The manual's worked example runs, and its links lead somewhere."""

import re
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from support import kernels, make_model, node, open_session

from wgpu_ep import registry

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_add_an_operator(monkeypatch):
    monkeypatch.setattr(registry, "OPERATORS", dict(registry.OPERATORS))
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    feeds = {"x": np.ones((2, 3, 4), np.float32), "f": np.arange(6, dtype=np.float32).reshape(2, 3)}
    nodes = [
        node("ScaleRows", ["x", "f"], ["z"], domain="com.example", shift=-2.0),
        node("Relu", ["z"]),
    ]
    model = make_model(nodes, feeds)
    model.opset_import.append(helper.make_opsetid("com.example", 1))
    session = open_session(model)
    expected = np.maximum(feeds["x"] * feeds["f"][..., None] - 2, 0)
    np.testing.assert_array_equal(session.run(None, feeds)[0], expected)
    assert kernels(session) == ["map"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
