"""The native ceiling in `bench`. It needs PyTorch, so it runs in the examples' environment."""

import pytest
from support import relative_error

from wgpu_ep.bench import native
from wgpu_ep.bench.check import Reference
from wgpu_ep.models import seeded
from wgpu_ep.parity.inputs import make_inputs


@pytest.mark.examples
def test_the_pytorch_encoder_is_the_same_model():
    path = seeded("tiny-bert", "float16")
    reference = Reference(path)
    feeds = make_inputs(reference.model, {"batch": 3, "sequence": 7}, 0)
    (ours,) = native.Encoder(path, graphs=False, device="cpu").run(None, feeds)
    assert relative_error(ours, reference.run(feeds)[0]) < 3e-3
