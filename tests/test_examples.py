"""Runs each file in examples/ for real."""

import ast
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support import relative_error

from wgpu_ep.cache import cache_directory
from wgpu_ep.models import seeded
from wgpu_ep.options import PROVIDER

EXAMPLES = Path(__file__).parent.parent / "examples"
TEXTS = ["A cat sleeps on the mat.", "A kitten naps.", "Stocks fell sharply.", "Rain is due."]


def run(script, *arguments, **options):
    done = subprocess.run(
        [sys.executable, script, *arguments], capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_one_changed_import(tmp_path):
    ours = EXAMPLES / "drop_in.py"
    theirs = tmp_path / "original.py"
    original = ours.read_text().replace("import wgpu_ep as ort", "import onnxruntime as ort")
    theirs.write_text(original.replace("ort.get_available_providers()", "['CPUExecutionProvider']"))
    mine, reference = (
        dict(line.split(": ", 1) for line in output.splitlines())
        for output in (
            run(each, seeded("tiny-bert", "float32"), cwd=tmp_path) for each in (ours, theirs)
        )
    )
    assert (mine["graph"], mine["inputs"]) == (reference["graph"], reference["inputs"])
    assert mine["providers"] == str([PROVIDER])
    values = (ast.literal_eval(each["first token"]) for each in (mine, reference))
    assert relative_error(*values) < 1e-5
    assert json.loads((tmp_path / mine["profile"]).read_text())


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def assert_within_noise(ours, on_onnxruntime, texts=TEXTS):
    """The floor is how far onnxruntime's own roundings move when the texts come one by one."""
    together = np.asarray(on_onnxruntime(texts))
    floor = relative_error(np.concatenate([on_onnxruntime([text]) for text in texts]), together)
    assert np.shape(ours) == (len(texts), 384)
    assert relative_error(np.asarray(ours), together) <= floor < 0.2


@pytest.mark.examples
@pytest.mark.hub
def test_fastembed(example):
    script = example("with_fastembed")
    embedder, original = (script.TextEmbedding(script.MODEL) for _ in range(2))
    script.move_to_gpu(embedder)
    assert_within_noise(list(embedder.embed(TEXTS)), lambda texts: list(original.embed(texts)))
    assert embedder.model.model.program.plans_made > 0


@pytest.mark.examples
@pytest.mark.hub
def test_optimum(example):
    script = example("with_optimum")
    model, original = script.load(), script.load()
    script.move_to_gpu(model)
    assert_within_noise(script.embed(model, TEXTS), lambda texts: script.embed(original, texts))
    assert model.providers == [PROVIDER] and model.session.program.plans_made > 0


@pytest.mark.examples
@pytest.mark.hub
def test_ray_with_two_workers(example, tmp_path):
    import pyarrow.parquet
    from huggingface_hub import constants

    # Even with usage statistics off, Ray asks cloud metadata services where it is running, unless
    # it finds this file in the home folder.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {
        "HOME": str(tmp_path),
        "HF_HOME": constants.HF_HOME,
        "WGPU_EP_CACHE": str(cache_directory()),
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this keeps Ray on loopback
    }
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    arguments = "texts.txt", "vectors", "--adapters", "0", "auto"
    run(EXAMPLES / "with_ray.py", *arguments, cwd=tmp_path, env=environment)
    rows = pyarrow.parquet.read_table(tmp_path / "vectors").to_pylist()
    workers = {row["worker"] for row in rows}
    assert len(workers) == 2
    assert sorted(row["text"] for row in rows) == sorted(TEXTS)
    script = example("with_ray")
    model, tokenizer = script.download()
    original = script.Embed(onnxruntime.InferenceSession(model), tokenizer)
    for worker in workers:
        share = [row for row in rows if row["worker"] == worker]
        assert_within_noise(
            [row["embedding"] for row in share],
            lambda texts: original({"text": np.array(texts)})["embedding"],
            [row["text"] for row in share],
        )
