"""Seeded random graphs against onnxruntime, with fusion on and off, on poisoned buffers."""

import numpy as np
import onnx
import pytest
from random_graphs import RandomGraph
from support import DEVICES, open_session, reference

from wgpu_ep.gpu.replay import Replay
from wgpu_ep.tensor import Storage

QUICK, THOROUGH = 30, 400


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """Fill the pool before each run, and each buffer again as it is given to a new tensor."""
    begin, record = Replay.begin, Replay.record

    def poison(size):
        return np.full(size // 4, 0x7FC0_7FC1, np.uint32)  # NaN, a huge integer, or large bytes

    def begin_poisoned(self, values):
        begin(self, values)  # which sizes the pool
        for buffer in self.memory.pool:
            self.device.handle.queue.write_buffer(buffer, 0, poison(buffer.size))
        return begin(self, values)

    def record_poisoned(self, encoder, start, stop):
        steps = [dispatch.step for dispatch in self.plan.dispatches]
        for position in range(start, stop):
            written = {storage for step in steps[:position] for storage in step.writes}
            for storage in set(steps[position].writes) - written:
                for buffer in self._buffers(storage) if type(storage) is Storage else ():
                    source = self.device.buffer(buffer.size)
                    self.device.handle.queue.write_buffer(source, 0, poison(buffer.size))
                    encoder.copy_buffer_to_buffer(source, 0, buffer, 0, buffer.size)
            record(self, encoder, position, position + 1)

    monkeypatch.setattr(Replay, "begin", begin_poisoned)
    monkeypatch.setattr(Replay, "record", record_poisoned)


def cases(graph, model):
    """The graph's own feeds, then longer ones on the first axis if the graph allows them."""
    yield graph.feeds, reference(model, graph.feeds)
    longer = {name: np.concatenate([x, x[::-1], -x[:1]]) for name, x in graph.feeds.items()}
    try:
        expected = reference(model, longer)
    except Exception:  # onnxruntime's errors have no narrower base
        return
    yield longer, expected


@pytest.mark.parametrize(
    "seed",
    [*range(QUICK), *(pytest.param(n, marks=pytest.mark.slow) for n in range(QUICK, THOROUGH))],
)
def test_random_graph(seed):
    graph = RandomGraph(seed)
    model = graph.model(graph.outputs)
    options = list(DEVICES.values())[seed % len(DEVICES)]
    sessions = [open_session(model, options | {"fusion": fusion}) for fusion in ("on", "off")]
    for feeds, expected in cases(graph, model):
        for session in sessions:
            where = f"{session.options}\n{onnx.printer.to_text(model.graph)[-3000:]}"
            for ours, theirs in zip(session.run(None, feeds), expected, strict=True):
                # Terms can cancel, so the error is held against the size of what went in.
                bound = 2e-5 * max(abs(theirs).max(), 4)
                np.testing.assert_allclose(ours, theirs, 0, bound, False, where, strict=True)
