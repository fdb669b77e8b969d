"""Faults that could kill or hang a process. `python process_faults.py NAME RUNTIME` plays one."""

import ctypes
import gc
import importlib
import json
import os
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import DEVICES, make_model, node, open_session

import wgpu_ep
from wgpu_ep.models import seeded

WEIGHTS = np.random.default_rng(0).integers(-128, 128, (64, 64), np.int8)


def projection(options, weights=WEIGHTS):
    feeds = {"a": np.zeros((1, 64), np.uint8)}
    return open_session(
        make_model(node("MatMulInteger", ["a", "w"]), feeds, {"w": weights}), options
    )


def assert_right(session, rows=20, weights=WEIGHTS):
    a = np.random.default_rng(rows).integers(0, 256, (rows, len(weights)), np.uint8)
    (product,) = session.run(None, {"a": a})
    np.testing.assert_array_equal(product, a.astype(np.int32) @ weights.astype(np.int32))


def threads(options):
    """Eight threads start cold together, then mix one shared session with their own."""
    start = threading.Barrier(8)

    def own_session(number):
        start.wait()
        return projection(options, np.roll(WEIGHTS, number))

    def work(number):
        for turn in range(50):
            assert_right(sessions[0], 17 + (number + turn) % 9)
            assert_right(sessions[number], 17 + turn % 9, np.roll(WEIGHTS, number))
            if turn % 10 == 0:
                assert_right(projection(options))
                with pytest.raises(wgpu_ep.InputError):
                    sessions[0].run(None, {"a": np.zeros((1, number + 1), np.uint8)})

    stderr = os.fstat(2)
    with ThreadPoolExecutor(8) as pool:
        sessions = list(pool.map(own_session, range(8)))
        list(pool.map(work, range(8)))
    assert os.path.samestat(stderr, os.fstat(2))


def interrupt(options):
    """Ctrl-C at many points of a run. None is lost, since that would loop for ever."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    session, feeds = projection(options), {"a": np.ones((20, 64), np.uint8)}
    for delay in np.random.default_rng(0).uniform(1e-4, 3e-3, 200):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay)
            while True:
                session.run(None, feeds)
        assert_right(session)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def fork(options):
    session = projection(options)
    assert_right(session)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        with pytest.raises(wgpu_ep.DeviceError, match="spawn"):
            assert_right(session)
        with pytest.raises(wgpu_ep.DeviceError, match="spawn"):
            projection(options)
        session.close()
        del session
        gc.collect()
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert_right(session)


def fork_before_the_gpu_is_opened(options):
    if (child := os.fork()) == 0:
        signal.alarm(120)
        assert_right(projection(options))
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def lost_device(options):
    first, second, third = (projection(options) for _ in range(3))
    for session in (first, second, third):
        assert_right(session)
    lost = first.device
    lost.handle.destroy()
    third.close()
    assert lost.lost
    assert_right(first)
    first.device.handle.destroy()
    with pytest.raises(wgpu_ep.DeviceError, match="was lost"):
        assert_right(first)
    for session in (first, second, projection(options)):
        assert_right(session)
    gc.collect()


def no_adapter(options):
    with pytest.raises(wgpu_ep.DeviceError, match="--install-software"):
        projection(options)


def damaged_cache(options):
    from wgpu_ep.gpu import software
    from wgpu_ep.tuning import tuning_file

    software.activate()
    os.environ["WGPU_EP_CACHE"] = str(Path.cwd())
    device = projection(options).device
    tuning = tuning_file(device.adapter, device.kernel)
    tuning.parent.mkdir()
    for content in (b'{"half', b"[1, 2]", b'{"few": "no such tile", "many": 3}', b"\xff\x00"):
        tuning.write_bytes(content)
        wgpu_ep.devices._open_devices.clear()
        assert_right(projection(options))
    model = seeded("tiny-bert")
    whole = model.read_bytes()
    model.write_bytes(whole[:1000])
    assert seeded("tiny-bert").read_bytes() == whole


def resident_mib():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return round(pages * os.sysconf("SC_PAGE_SIZE") / 2**20, 1)


def freeing(options):
    """64 MiB of weights, held on the host and on the device, go when the session does."""
    feeds = {"x": np.float32([[1]])}
    nodes = [node("Cast", ["x"], ["ids"], to=7), node("Gather", ["w", "ids"])]
    for name, rows in (("small", 1024), ("large", 16384)):
        model = make_model(nodes, feeds, {"w": np.ones((rows, 1024), np.float32)})
        Path(name).write_bytes(model.SerializeToString())
        del model
    open_session("small", options).run(None, feeds)
    runtime = importlib.import_module("wgpu" if options["runtime"] == "wgpu" else "wgpudawn")

    def in_buffers():
        return runtime.diagnostics.object_counts.get_dict()["Buffer"].get("resource_mem", 0)

    before = resident_mib()
    gc.disable()  # buffers must not wait for the collector, which does not know their size
    for ending in ("close", "drop"):
        session = open_session("large", options)
        assert session.run(None, feeds)[0].sum() == 1024
        assert in_buffers() >= 64 << 20 and resident_mib() > before + 64
        if ending == "close":
            session.close()
        else:
            del session
        assert in_buffers() == 0
        assert resident_mib() < before + 16, (ending, before, resident_mib())


def soak(options, runs, shapes):
    """Prints memory around many runs of one shape on eight threads, then around many shapes."""
    session = open_session(seeded("tiny-bert"), options)

    def run(shape):
        ids = np.arange(shape[0] * shape[1]).reshape(shape) % 256
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return session.run(None, feeds)[0]

    grid = [(1 + number % 10, 1 + number // 10) for number in range(int(shapes))]
    figures = {"runs": int(runs), "shapes": len(set(grid)), "threads": 8}
    # Memory grows to suit the largest shape, and each tile variant is compiled once.
    for shape in (grid[-1], *grid[::7]):
        run(shape)
    expected = run((1, 8))
    with ThreadPoolExecutor(8) as pool:

        def repeat(count):
            def share(_):
                return all(np.array_equal(run((1, 8)), expected) for _ in range(count // 8))

            assert all(pool.map(share, range(8)))

        repeat(160)
        figures["before"] = resident_mib()
        repeat(int(runs))
        figures["after runs"] = resident_mib()
    compiled = session.device.compiled
    for shape in grid:
        assert np.isfinite(run(shape)).all()
    figures["after shapes"] = resident_mib()
    figures["new shaders"] = session.device.compiled - compiled
    figures["plans"] = session.program.plans_made
    print(json.dumps(figures))


if __name__ == "__main__":
    # From 3.12, Python itself warns about the fork that is played here.
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    name, runtime, *arguments = sys.argv[1:]
    globals()[name](DEVICES[runtime], *arguments)
