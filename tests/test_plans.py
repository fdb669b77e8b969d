"""What a whole model costs: dispatches, plans, shaders, bind groups and memory."""

import numpy as np
import pytest
from support import DEVICES, assert_projects_on, kernels, open_session

from wgpu_ep.models import seeded


def feeds(batch, length, seed=0):
    ids = np.random.default_rng(seed).integers(0, 100, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


def test_a_layer_is_eleven_dispatches(device):
    session = open_session(seeded("tiny-bert"), device)
    session.run(None, feeds(2, 20))
    assert_projects_on(session, device)
    layers = kernels(session)[kernels(session).index("quantize") :]
    assert len(layers) == 2 * 11


@pytest.mark.parametrize("name", ["wgpu", "core"])
def test_new_lengths_need_no_new_plan_or_shader(name):
    session = open_session(seeded("tiny-bert"), DEVICES[name])
    session.run(None, feeds(3, 40))
    compiled, weights = session.device.compiled, session.program.memory.weight_bytes
    bind_groups = session.program.latest.bind_groups_built
    for batch, length in [(1, 17), (2, 33), (3, 9), (5, 4), (1, 40)]:
        fresh = open_session(seeded("tiny-bert"), DEVICES[name]).run(None, feeds(batch, length))
        np.testing.assert_array_equal(session.run(None, feeds(batch, length)), fresh)
    assert session.program.plans_made == 1
    assert session.program.latest.bind_groups_built == bind_groups
    assert (session.device.compiled, session.program.memory.weight_bytes) == (compiled, weights)


def test_plans_share_weights_and_survive_a_growing_pool():
    session = open_session(seeded("tiny-bert"))
    first = session.run(None, feeds(1, 1))
    weights = session.program.memory.weight_bytes
    session.run(None, feeds(8, 40))
    np.testing.assert_array_equal(session.run(None, feeds(1, 1)), first)
    assert session.program.plans_made == 2
    assert session.program.memory.weight_bytes == weights


def test_the_pool_has_room_for_longer_texts_within_the_memory_target():
    with open_session(seeded("minilm")) as session:
        session.run(None, feeds(1, 4))
        replay, memory = session.program.latest, session.program.memory
        built = replay.bind_groups_built
        assert memory.pool_bytes < 0.2 * memory.weight_bytes
        session.run(None, feeds(1, 100))
        assert session.program.latest is replay and replay.bind_groups_built == built
