"""Plays each of `process_faults` in a process of its own, which must end well and in silence."""

import json
import os
import subprocess
import sys

import process_faults
import pytest

from wgpu_ep.gpu.adapters import is_installed

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, timers or /proc")


@pytest.fixture(params=["wgpu", "dawn"])
def play(request, tmp_path):
    if not (is_installed(request.param) or os.environ.get("CI")):
        pytest.skip("needs the extra 'matrix'")

    def run(name, *arguments, environment=os.environ, quiet=True, seconds=300):
        command = [sys.executable, process_faults.__file__, name, request.param, *arguments]
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=tmp_path, env=environment, timeout=seconds
        )
        assert done.returncode == 0, done.stderr
        assert not (quiet and done.stderr), done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize(
    "name",
    [
        "threads",
        "damaged_cache",
        pytest.param("interrupt", marks=linux),
        pytest.param("fork", marks=linux),
        pytest.param("fork_before_the_gpu_is_opened", marks=linux),
        pytest.param("freeing", marks=linux),
    ],
)
def test_fault(play, name):
    play(name)


def test_lost_device(play):
    play("lost_device", quiet=False)  # wgpu logs the loss


@linux
def test_no_adapter(play, tmp_path):
    nothing = str(tmp_path / "nothing.json")
    lists = "VK_DRIVER_FILES", "VK_ICD_FILENAMES", "__EGL_VENDOR_LIBRARY_FILENAMES"
    hidden = dict.fromkeys(lists, nothing) | {"WGPU_EP_CACHE": str(tmp_path)}
    play("no_adapter", environment=os.environ | hidden | {"VK_ADD_DRIVER_FILES": ""})


@linux
@pytest.mark.parametrize(
    ("runs", "shapes"), [(400, 100), pytest.param(10_000, 1_000, marks=pytest.mark.slow)]
)
def test_memory_is_flat(play, runs, shapes):
    figures = json.loads(play("soak", str(runs), str(shapes), seconds=1800))
    print(figures)
    assert figures["after runs"] - figures["before"] < 4
    assert figures["after shapes"] - figures["after runs"] < 8
