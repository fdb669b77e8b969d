"""A tape gives the sizes that plain arithmetic gives, or refuses."""

import numpy as np

from wgpu_ep.tracing import Tape, ceil_div, derive, is_traced, same


def arrays(*shape):
    return [np.empty(shape, bool)]


def sizes(batch, length):
    rows = batch * length
    tiles = ceil_div(rows, 16) if rows <= 100 else ceil_div(rows, 64)
    return [tiles, rows * 768 // length, 7 - length, (length + 3) % 5, derive(min, batch, length)]


def test_replay_equals_arithmetic_until_a_guard_fails():
    tape = Tape(arrays(2, 9))
    slots = [tape.slot_of(size) for size in sizes(tape.dimension(0, 0), tape.dimension(0, 1))]
    recording = tape.finish(slots)
    for batch, length in np.random.default_rng(0).integers(1, 20, (200, 2)).tolist():
        values = recording.replay(arrays(batch, length))
        if batch * length > 100:
            assert values is None
        else:
            assert [values[slot] for slot in slots] == sizes(batch, length)


def test_products_cancel_without_a_guard():
    tape = Tape(arrays(2, 9))
    batch, length = tape.dimension(0, 0), tape.dimension(0, 1)
    width = batch * 768 * length // (length * batch)
    assert not is_traced(width) and width == 768
    assert same(batch * length * 8 % 4, 0) and batch * length == length * batch
    assert tape.finish([]).replay(arrays(5, 1)) is not None


def test_looking_at_a_size_pins_it():
    tape = Tape(arrays(2, 9))
    assert list(range(tape.dimension(0, 0))) == [0, 1]
    recording = tape.finish([])
    assert recording.replay(arrays(2, 4)) is not None
    assert recording.replay(arrays(3, 9)) is None
