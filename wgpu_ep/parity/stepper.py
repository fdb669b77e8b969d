"""Steps through the plan that a real run uses, with its real buffers.

Once a tensor is written it is read back, and then replaced with onnxruntime's. Every pass thus
starts from the reference's inputs, and no error is handed on to the next.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from wgpu_ep.dtypes import FLOAT32, Array
from wgpu_ep.errors import LimitError
from wgpu_ep.gpu.replay import Replay
from wgpu_ep.lowering import strided
from wgpu_ep.passes import Producer
from wgpu_ep.plan.planner import Plan
from wgpu_ep.tensor import Constant, HostValue, Storage, Tensor
from wgpu_ep.tracing import peek

_SIGN_BIT = 1 << 31


@dataclass(frozen=True)
class Sample:
    name: str
    actual: Array  # valid until the next sample is asked for
    passes: tuple[str, ...] = ()  # those that made it from values already replaced
    problem: str | None = None


class Stepper:
    def __init__(
        self,
        replay: Replay,
        tape: list[Any],
        outputs: Sequence[ir.Value],
        expected: Mapping[str, Array],
    ) -> None:
        """`expected` is in the order of the graph. The plan must have been made for this tape."""
        self._replay, self._plan, self._tape, self._expected = replay, replay.plan, tape, expected
        self._views = _views_by_storage(replay.plan, tape, outputs, list(expected))
        self._trails: dict[Storage, set[int]] = defaultdict(set)
        self._holders: dict[int, tuple[Storage, int]] = {}  # by buffer, with the pass that wrote it
        self._overwritten: dict[int, str] = {}  # by the pass that reads too late

    def samples(self) -> Iterator[Sample]:
        yield from self._host_samples()
        replay, dispatches = self._replay, self._plan.dispatches
        last_writer = {s: at for at, each in enumerate(dispatches) for s in each.step.writes}
        encoder, start = replay.begin(self._tape), 0
        for position, dispatch in enumerate(dispatches):
            self._follow(position)
            writes = dispatch.step.writes
            ready = [s for s in writes if s in self._views and last_writer[s] == position]
            if ready:
                replay.record(encoder, start, position + 1)
                arrays = replay.read(encoder, [(each, [peek(each.size)]) for each in ready])
                for storage, array in zip(ready, arrays, strict=True):
                    yield from self._replace(storage, array, position)
                encoder, start = replay.encoder(), position + 1

    def _host_samples(self) -> Iterator[Sample]:
        found = {}
        for storage, views in self._views.items():
            array = storage.array if isinstance(storage, Constant) else None
            if isinstance(storage, HostValue):
                array = self._tape[storage.slot]  # None if the plan has no use for it
            if array is not None:
                found.update({name: (array, tensor) for name, tensor in views})
        for name in self._expected:
            if name in found:
                yield Sample(name, _view(*found[name]))

    def _follow(self, position: int) -> None:
        """Note which passes stand behind each tensor, and which tensor each buffer holds."""
        step, buffers = self._plan.dispatches[position].step, self._plan.assignment.buffers
        trail = {position}.union(*(self._trails[storage] for storage in step.reads))
        for storage in step.writes:
            self._trails[storage] |= trail
            self._holders.update(dict.fromkeys(buffers.get(storage, ()), (storage, position)))
        for storage in step.reads:
            for buffer in buffers.get(storage, ()):
                holder, writer = self._holders.get(buffer, (storage, 0))
                if holder is not storage:
                    name = (
                        repr(self._views[storage][0][0]) if storage in self._views else "a tensor"
                    )
                    self._overwritten[position] = (
                        f"pass {position} reads {name} after pass {writer} has reused its buffer"
                    )

    def _replace(self, storage: Storage, array: Array, position: int) -> Iterator[Sample]:
        replay, dispatches = self._replay, self._plan.dispatches
        trail = sorted(self._trails.pop(storage))
        passes = tuple(f"#{at} {dispatches[at].step.kernel}" for at in trail)
        problem = next((self._overwritten[at] for at in trail if at in self._overwritten), None)

        step, published = dispatches[position].step, None
        if isinstance(step, Producer) and step.range and step.out.storage is storage:
            published = step.range.storage
            (words,) = replay.read(replay.encoder(), [(published, [2])])
            if (found := _bounds(words)) != (own := _bounds(_range_words(array))):
                problem = problem or f"it publishes the range {found}, but its values span {own}"

        # The first view is the pass's own result. The others are then judged on their layout alone.
        views = self._views[storage]
        for name, tensor in views:
            yield Sample(name, _view(array, tensor), passes, problem)
            if _view(array, tensor).shape == self._expected[name].shape and name == views[0][0]:
                _view(array, tensor)[...] = self._expected[name]
                passes, problem = (), None
        for name, tensor in views[::-1]:
            if _view(array, tensor).shape == self._expected[name].shape:
                _view(array, tensor)[...] = self._expected[name]

        # A value that the device cannot hold has been reported as a mismatch above.
        with contextlib.suppress(LimitError):
            replay.write(storage, array)
        if published:
            self._trails.pop(published)
            replay.write(published, _range_words(array))


def _views_by_storage(
    plan: Plan, tape: list[Any], outputs: Sequence[ir.Value], names: Sequence[str]
) -> dict[Storage, list[tuple[str, Tensor]]]:
    # The branches of two Ifs may use one name for different values.
    counts = Counter(value.name for value in plan.tensors)
    tensors = {value.name: t for value, t in plan.tensors.items() if counts[value.name] == 1}
    for value, result in zip(outputs, plan.results, strict=True):
        if result.storage:  # a copy, if the output is a view that is not dense
            tensors[value.name] = Tensor.over(result.storage, tape[result.slot])
    views = defaultdict(list)
    for name in names:
        if name in tensors:
            views[tensors[name].storage].append((name, tensors[name]))
    return dict(views)


def _view(array: Array, tensor: Tensor) -> Array:
    shape, strides = (tuple(map(peek, each)) for each in (tensor.shape, tensor.strides))
    return strided(array, shape, strides, peek(tensor.offset))


def _range_words(array: Array) -> Array:
    """As range.wgsl.jinja lays them out."""
    floats = array.astype(FLOAT32, copy=False)
    return np.array([floats.view(each).max(initial=0) for each in ("i4", "u4")], np.uint32)


def _bounds(words: Array) -> str:
    high, low = words.view(FLOAT32)
    return f"[{low if words[1] > _SIGN_BIT else 0.0}, {high}]"
