"""Decoding with the cache on the device equals decoding with the cache on the host."""

import gc
import weakref

import numpy as np
import pytest
from support import DEVICES, make_model, node, open_session

import wgpu_ep
from wgpu_ep.generation import Decoder
from wgpu_ep.gpu.device import Device
from wgpu_ep.gpu.memory import Memory
from wgpu_ep.models import pretrained, seeded

MODELS = ["tiny-gpt2", "tiny-llama"]


class HostDecoder:
    """Feeds each present back as a NumPy array."""

    def __init__(self, session):
        self.session, self.layout, self.past = session, Decoder(session), {}

    def feeds(self, ids):
        return self.layout.feeds(ids) | self.past

    def step(self, ids):
        logits, *presents = self.session.run(None, self.feeds(ids))
        names = [each.name for each in self.session.get_inputs() if each.name.startswith("past")]
        self.past = dict(zip(names, presents, strict=True))
        self.layout.length += logits.shape[1]
        return logits


def tokens(seed, batch, length):
    return np.random.default_rng(seed).integers(0, 100, (batch, length))


def blocks(decoder):
    return [value.feed(decoder._session.device).block for value in decoder.cache]


@pytest.mark.parametrize("name", ["wgpu", "core", "matrix"])
@pytest.mark.parametrize("model", MODELS)
def test_resident_cache_gives_the_same_logits(model, name):
    session = open_session(seeded(model), DEVICES[name])
    resident, host = Decoder(session), HostDecoder(session)
    # A prompt, single steps across a doubling, and a draft to verify.
    for seed, length in enumerate([59, *[1] * 8, 4, 1]):
        ids = tokens(seed, 1 if model == "tiny-llama" else 3, length)
        np.testing.assert_array_equal(resident.step(ids), host.step(ids))
    for value, expected in zip(resident.cache, host.past.values(), strict=True):
        assert value.device_name() == "webgpu" and value.shape() == list(expected.shape)
        np.testing.assert_array_equal(value.numpy(), expected, strict=True)


@pytest.mark.parametrize("model", MODELS)
def test_feeding_one_past_twice(model):
    session = open_session(seeded(model))
    trunk = [tokens(0, 1, 5), [[1]], [[2]]]

    def from_the_host(*steps):
        host = HostDecoder(session)
        return [host.step(ids) for ids in (*trunk, *steps)][-1]

    first, second = Decoder(session), Decoder(session)
    for ids in trunk:
        first.step(ids)
    second.cache, second.length = first.cache, first.length
    first.step([[3]])
    second.step([[4]])
    np.testing.assert_array_equal(first.step([[5]]), from_the_host([[3]], [[5]]))
    np.testing.assert_array_equal(second.step([[6]]), from_the_host([[4]], [[6]]))


def test_a_rejected_draft_is_overwritten_in_place():
    session = open_session(seeded("tiny-gpt2"))
    decoder, host = Decoder(session), HostDecoder(session)
    for ids in (tokens(0, 1, 5), [[1]]):
        decoder.step(ids), host.step(ids)
    accepted, before = (decoder.cache, decoder.length), blocks(decoder)
    decoder.step([[7, 8, 9]])
    decoder.cache, decoder.length = accepted
    np.testing.assert_array_equal(decoder.step([[2]]), host.step([[2]]))
    assert blocks(decoder) == before


def test_one_value_fed_as_several_pasts():
    session = open_session(seeded("tiny-llama"))
    decoder, host = Decoder(session), HostDecoder(session)
    for ids in (tokens(0, 1, 5), [[1]]):
        decoder.step(ids), host.step(ids)
    decoder.cache = [decoder.cache[0]] * len(decoder.cache)
    host.past = dict.fromkeys(host.past, decoder.cache[0].numpy())
    np.testing.assert_array_equal(decoder.step([[2]]), host.step([[2]]))


@pytest.mark.parametrize("name", ["wgpu", "core"])
@pytest.mark.parametrize("model", MODELS)
def test_a_step_costs_the_same_whatever_the_cache_holds(model, name, monkeypatch):
    session = open_session(seeded(model), DEVICES[name])
    decoder, program = Decoder(session), session.program
    moved, write, download = [], Device.write, Memory.download

    def counted_write(self, buffers, data):
        moved.append(data.size)
        write(self, buffers, data)

    def counted_download(self, encoder, tensors):
        moved.extend(array.nbytes for _, _, array in tensors)
        download(self, encoder, tensors)

    monkeypatch.setattr(Device, "write", counted_write)
    monkeypatch.setattr(Memory, "download", counted_download)
    for ids in (tokens(0, 1, 70), [[1]], [[2]]):
        decoder.step(ids)
    costs = set()
    for _ in range(50):
        moved.clear()
        decoder.step([[3]])
        mask = 4 * decoder.length if model == "tiny-gpt2" else 0
        built = program.plans_made, program.latest.bind_groups_built, session.device.compiled
        costs.add((sum(moved) - mask, program.memory.pool_bytes, *built, *blocks(decoder)))
    assert len(costs) == 1


@pytest.mark.parametrize("model", ["tiny-gpt2", "tiny-llama"])
def test_memory_is_flat_between_doublings(model):
    session = open_session(seeded(model))
    decoder, memory = Decoder(session), session.program.memory
    decoder.step(tokens(0, 1, 10))
    held = {}
    for _ in range(1000):
        decoder.step([[1]])
        cache = sum(buffer.size for block in blocks(decoder) for buffer in block.buffers)
        capacity = blocks(decoder)[0].shape[-2]
        # A mask is as long as the cache, and its buffer grows at its own times.
        plan = session.program.latest.plan
        masks = (
            plan.assignment.buffers[s][0] for s, name in plan.uploads.items() if "mask" in name
        )
        pool = memory.pool_bytes - sum(memory.pool[at].size for at in masks)
        held.setdefault(capacity, set()).add(cache + pool + memory.staging_bytes)
    assert list(held) == [64, 128, 256, 512, 1024]
    assert all(len(sizes) == 1 for sizes in held.values())


def test_old_blocks_are_freed_when_the_cache_doubles():
    decoder = Decoder(open_session(seeded("tiny-gpt2")))
    decoder.step(tokens(0, 1, 60))
    decoder.step([[1]])
    small = weakref.ref(blocks(decoder)[0])
    assert small().shape[-2] == 64
    for _ in range(6):
        decoder.step([[1]])
    gc.collect()
    assert small() is None and blocks(decoder)[0].shape[-2] == 128


def test_values_pass_between_sessions_and_devices():
    x = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)
    model = make_model(
        [node("Add", ["x", "x"]), node("Identity", ["x"], ["same"])],
        {"x": x},
        outputs=["y", "same"],
    )
    value = wgpu_ep.OrtValue.ortvalue_from_numpy(x, "webgpu")
    for name in ("wgpu", "wgpu", "dawn"):
        session = open_session(model, DEVICES[name])
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", value)
        binding.bind_output("same", "webgpu")
        binding.bind_output("y", "webgpu")
        session.run_with_iobinding(binding)
        same, value = binding.get_outputs()
        np.testing.assert_array_equal(
            binding.copy_outputs_to_cpu(), [same.numpy(), 2 * same.numpy()]
        )
    np.testing.assert_array_equal(value.numpy(), 8 * x)


def test_binding_mistakes_are_named():
    binding = (session := open_session(seeded("tiny-gpt2"))).io_binding()
    with pytest.raises(wgpu_ep.InputError, match="no output is bound"):
        session.run_with_iobinding(binding)
    with pytest.raises(wgpu_ep.InputError, match="'cuda'"):
        binding.bind_output("logits", "cuda")
    with pytest.raises(wgpu_ep.InputError, match="'logit'"):
        binding.bind_output("logit")
    binding.bind_output("logits")
    with pytest.raises(wgpu_ep.InputError, match="'input_ids' is missing"):
        session.run_with_iobinding(binding)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("model", ["distilgpt2", "smollm2"])
def test_pretrained_decoders_pass_compare_at_each_of_64_steps(model):
    path = pretrained(model)
    session = open_session(path)
    resident, host, ids = Decoder(session), HostDecoder(session), [[464, 3139, 286, 4881, 318]]
    for _ in range(64):
        assert wgpu_ep.compare(path, host.feeds(ids)).passed
        logits = resident.step(ids)
        np.testing.assert_array_equal(logits, host.step(ids))
        ids = logits[:, -1:].argmax(-1)
