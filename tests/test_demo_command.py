"""`wgpu-ep demo` and `wgpu-ep devices`, as a user runs them."""

import subprocess
import sys

import pytest

from wgpu_ep.devices import choose_adapter


def wgpu_ep(*arguments):
    command = [sys.executable, "-P", "-c", "from wgpu_ep.cli import main; main()", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8")


def test_devices():
    done = wgpu_ep("devices")
    assert (done.returncode, done.stderr) == (0, "")
    assert f"Default: {choose_adapter('auto').name}" in done.stdout


@pytest.mark.hub
def test_sentiment():
    done = wgpu_ep("demo", "A [bold]wonderful[/bold] film.", "Dreadful and \x1b[31mboring.")
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert "POSITIVE" in lines[lines.index("A [bold]wonderful[/bold] film.") + 1]
    assert "NEGATIVE" in lines[lines.index("Dreadful and \\x1b[31mboring.") + 1]
    assert "2 of 2 answers as on onnxruntime CPU" in done.stdout


def test_a_missing_checkpoint_is_an_error_without_a_traceback(tmp_path):
    done = wgpu_ep("demo", "--model", str(tmp_path))
    assert done.returncode == 2
    assert "config.json" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["fill-mask"], "paris"),
        (["search"], "Profile the code"),
        (["generate", "What is the capital of France?"], "Paris"),
    ],
)
def test_other_tasks(arguments, expected):
    done = wgpu_ep("demo", *arguments)
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout.splitlines()[1]
