"""A plan bound to a device. A run uploads the inputs, records the dispatches and reads back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wgpu_ep.dtypes import Array, device_dtype, to_device_bytes
from wgpu_ep.errors import InputError, LimitError
from wgpu_ep.gpu.device import Buffer
from wgpu_ep.gpu.memory import Memory
from wgpu_ep.gpu.native import record_dispatches
from wgpu_ep.plan.planner import BlockPlan, Dispatch, Plan, Result
from wgpu_ep.resident import Block
from wgpu_ep.tensor import Constant, Counters, Storage
from wgpu_ep.tracing import round_up

_ALIGNMENT = 256  # of a binding's offset, under WebGPU's default limits
_MOST_GROUPS = 65535  # along one axis
_FIRST_SUBMIT = 12  # dispatches; each later submit ends three times as far in


class Replay:
    def __init__(self, plan: Plan, memory: Memory) -> None:
        self.plan, self.memory, self.device = plan, memory, memory.device
        self.bind_groups_built = 0
        self.grids: list[list[int]] = []
        dispatches = plan.dispatches
        self._pipelines = [self.device.pipeline(each.shader) for each in dispatches]

        # One buffer holds a block of uniforms for each dispatch, filled from the tape.
        blocks = [round_up(4 * len(each.words), _ALIGNMENT) for each in dispatches]
        self._starts = np.cumsum([0, *blocks])
        self._uniforms = self.device.buffer(int(self._starts[-1]), "UNIFORM|COPY_DST")
        self._words = np.zeros(self._starts[-1] // 4, np.uint32)
        self._word_places = _indices(
            start // 4 + position
            for start, each in zip(self._starts, dispatches, strict=False)
            for position in range(len(each.words))
        )
        # Each (storage, part) needs so many bytes of one buffer of the pool.
        limit = self.device.target.binding_bytes
        needs = [
            (plan.byte_sizes[storage], part * limit, buffer)
            for storage, parts in plan.assignment.buffers.items()
            for part, buffer in enumerate(parts)
        ]
        self._part_starts, self._part_buffers = (_indices(n[at] for n in needs) for at in (1, 2))
        slots = [*(word for each in dispatches for word in each.words), *(n[0] for n in needs)]
        distinct, sources = np.unique(_indices(slots), return_inverse=True)
        self._slots: list[int] = distinct.tolist()
        self._word_sources, self._size_sources = np.split(sources, [self._word_places.size])
        self._numbers: list[int] | None = None
        results = (each.storage for each in plan.results)
        self._returned = [plan.byte_sizes[each] for each in results if each in plan.byte_sizes]

        storages = dict.fromkeys(storage for each in dispatches for storage in each.storages)
        self._weight_bytes = sum(each.nbytes for each in storages if isinstance(each, Constant))
        counters = (each for each in storages if isinstance(each, Counters))
        self._counter_offsets: dict[Storage, int] = {
            each: number * _ALIGNMENT for number, each in enumerate(counters)
        }
        self._counters = self.device.buffer(len(self._counter_offsets) * _ALIGNMENT)
        self._bind_groups: list[Any] = [None] * len(dispatches)
        self._bound: list[list[Buffer]] = [[] for _ in dispatches]
        self._generation = -1
        self._resident: dict[Storage, Block] = {}

    def run(self, values: list[Any]) -> list[Any]:
        """Run on the slots of a replayed tape."""
        encoder = self.begin(values)
        # Submitting early lets the GPU work while the rest is recorded.
        start, stop = 0, _FIRST_SUBMIT
        while stop + _FIRST_SUBMIT < len(self._pipelines):
            self.record(encoder, start, stop)
            self.device.handle.queue.submit([encoder.finish()])
            encoder = self.encoder()
            start, stop = stop, stop * 3
        self.record(encoder, start, len(self._pipelines))
        return self.finish(encoder, values)

    def encoder(self) -> Any:
        return self.device.handle.create_command_encoder()

    def begin(self, values: list[Any]) -> Any:
        """Size and fill the buffers. Gives the encoder for the first dispatches."""
        numbers = [values[slot] for slot in self._slots]
        if numbers != self._numbers:
            self._numbers = None
            self._resize(np.array(numbers, np.int64), sum(values[at] for at in self._returned))
            self._numbers = numbers
        resident = {each.storage: self._block(each, values) for each in self.plan.blocks}
        if self._generation != self.memory.generation or resident != self._resident:
            self._generation, self._resident = -1, resident
            self._bind()
            self._generation = self.memory.generation
        for storage, name in self.plan.uploads.items():
            try:
                self.write(storage, values[storage.slot])
            except LimitError as error:
                raise LimitError(f"{name!r}: {error}") from None
        encoder = self.encoder()
        if self._counter_offsets:
            encoder.clear_buffer(self._counters)
        return encoder

    def record(self, encoder: Any, start: int, stop: int, **options: Any) -> None:
        compute = encoder.begin_compute_pass(**options)
        columns = self._pipelines, self._bind_groups, self.grids
        dispatches = zip(*(column[start:stop] for column in columns), strict=True)
        record_dispatches(self.device, compute, dispatches)
        compute.end()

    def finish(self, encoder: Any, values: list[Any]) -> list[Any]:
        """Submit what is left, and give the outputs: new arrays, or DeviceArrays if resident."""
        results = self.plan.results
        wanted = [(r.storage, values[r.slot]) for r in results if r.storage and not r.resident]
        if self.plan.fault_word:
            wanted.append((self.plan.fault_word, ()))
        arrays = self.read(encoder, wanted)
        if self.plan.fault_word and (fault := int(arrays.pop())):
            raise InputError(self.plan.faults[fault - 1])
        computed = iter(arrays)

        def output(result: Result) -> Any:
            if result.storage is None:
                return np.array(values[result.slot])
            if result.resident:
                return self._resident[result.storage].show(result.dtype, values[result.slot])
            return next(computed)

        return [output(result) for result in results]

    def read(self, encoder: Any, wanted: Sequence[tuple[Storage, Sequence[int]]]) -> list[Array]:
        """Submit `encoder`, then read the first elements of some storages, in the given shapes."""
        arrays = [np.empty(shape, device_dtype(storage.dtype)) for storage, shape in wanted]
        pairs = list(zip((storage for storage, _ in wanted), arrays, strict=True))
        places = [(self._buffers(s), self._counter_offsets.get(s, 0), array) for s, array in pairs]
        self.memory.download(encoder, places)
        with np.errstate(over="ignore"):
            return [array.astype(storage.dtype, copy=False) for storage, array in pairs]

    def write(self, storage: Storage, array: Array) -> None:
        data = to_device_bytes(array)
        if isinstance(storage, Counters):
            self.device.handle.queue.write_buffer(
                self._counters, self._counter_offsets[storage], data
            )
        else:
            self.device.write(self._buffers(storage), data)

    def _block(self, plan: BlockPlan, values: list[Any]) -> Block:
        if plan.fed is not None and values[plan.reused]:
            block: Block = values[plan.fed].block
            return block
        return self.memory.block(plan.storage.dtype, values[plan.shape])

    def _buffers(self, storage: Storage) -> list[Buffer]:
        if storage in self._resident:
            return self._resident[storage].buffers
        if isinstance(storage, Constant):
            return self.memory.weight(storage)
        if isinstance(storage, Counters):
            return [self._counters]
        return [self.memory.pool[each] for each in self.plan.assignment.buffers[storage]]

    def _resize(self, numbers: Array, returned_bytes: int) -> None:
        sizes = np.zeros(self.plan.assignment.count, np.int64)
        needed = numbers[self._size_sources] - self._part_starts
        np.maximum.at(sizes, self._part_buffers, needed.clip(0, self.device.target.binding_bytes))
        # An output is also staged, and then copied into an array.
        self.device.require_room(self._weight_bytes + int(sizes.sum()) + 2 * returned_bytes)
        self.memory.reserve(sizes.tolist(), self._weight_bytes)

        self._words[self._word_places] = numbers[self._word_sources]  # negative strides wrap
        self.device.write([self._uniforms], self._words.view(np.uint8))
        # Workgroups are counted in one dimension, and folded into two past the limit of an axis.
        counts = self._words[self._starts[:-1] // 4].astype(np.int64)
        layers = np.maximum(-(-counts // _MOST_GROUPS), 1)
        self.grids = np.stack([-(-counts // layers), layers], axis=1).tolist()

    def _bind(self) -> None:
        for position, dispatch in enumerate(self.plan.dispatches):
            buffers = [buffer for each in dispatch.storages for buffer in self._buffers(each)]
            if buffers != self._bound[position]:
                self._bind_groups[position] = self._bind_group(position, dispatch)
                self._bound[position] = buffers
                self.bind_groups_built += 1

    def _bind_group(self, position: int, dispatch: Dispatch) -> Any:
        start, stop = self._starts[position : position + 2].tolist()
        resources = [{"buffer": self._uniforms, "offset": start, "size": stop - start}]
        for binding, storage in zip(dispatch.shader.bindings, dispatch.storages, strict=True):
            small = binding.access == "scalar" or isinstance(storage, Counters)
            window = {"offset": self._counter_offsets.get(storage, 0), "size": 16} if small else {}
            resources += [{"buffer": buffer, **window} for buffer in self._buffers(storage)]
        entries = [{"binding": number, "resource": each} for number, each in enumerate(resources)]
        layout = self._pipelines[position].layout
        return self.device.handle.create_bind_group(layout=layout, entries=entries)


def _indices(numbers: Any) -> Array:
    return np.fromiter(numbers, np.int64)
