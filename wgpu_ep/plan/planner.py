"""Builds a plan: the dispatches of a graph, for every input that passes the plan's guards."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir

from wgpu_ep.dtypes import DType
from wgpu_ep.errors import LimitError, WgpuEpError
from wgpu_ep.lowering import Emitted, Source
from wgpu_ep.passes import Pass
from wgpu_ep.plan.buffers import Assignment, assign_buffers
from wgpu_ep.plan.fusion import drop_unused, fuse
from wgpu_ep.plan.nodes import BoundNode
from wgpu_ep.plan.walker import Walker
from wgpu_ep.resident import Cache, DeviceArray, Fed, fed_tensor
from wgpu_ep.target import Target
from wgpu_ep.tensor import HostValue, Storage, Tensor
from wgpu_ep.tracing import Recording, peek
from wgpu_ep.wgsl import Shader, build_call, fits


@dataclass(frozen=True)
class Dispatch:
    step: Pass
    sources: tuple[Source, ...]
    stage: str
    shader: Shader
    storages: list[Storage]  # one for each binding
    words: list[int]  # tape slots of the uniforms; the first holds the number of workgroups


@dataclass(frozen=True)
class Result:
    """A graph output: `storage` on the device, or else the array in the tape's `slot`."""

    dtype: DType
    storage: Storage | None
    slot: int  # the shape if on the device
    resident: bool = False


class BlockPlan(NamedTuple):
    """Where a storage that outlives the run comes from. The other fields are tape slots."""

    storage: Storage
    fed: int | None  # a DeviceArray, whose block it is...
    reused: int  # ...when this is true
    shape: int  # of a new block otherwise


@dataclass(frozen=True, eq=False)
class Plan:
    recording: Recording
    dispatches: list[Dispatch]
    assignment: Assignment
    byte_sizes: dict[Storage, int]  # tape slots, for each storage in the assignment
    uploads: dict[HostValue, str]  # with the name that an error gives them
    results: list[Result]
    blocks: list[BlockPlan]
    fault_word: Storage | None
    faults: list[str]
    # Every value of the graph, at the sizes that were traced. Fusion leaves some never written.
    tensors: dict[ir.Value, Tensor]


@dataclass(frozen=True)
class Planner:
    nodes: Sequence[BoundNode]
    target: Target
    fusion: bool = True
    constants: dict[Hashable, Tensor] = field(default_factory=dict)

    def plan(
        self,
        inputs: Sequence[ir.Value],
        arrays: Sequence[Any],
        outputs: Sequence[ir.Value],
        resident: Collection[ir.Value] = (),
    ) -> Plan:
        """`arrays` are NumPy's or on the device. The outputs in `resident` stay on the device."""
        walker = Walker(inputs, arrays, self.target, self.constants)
        for value, array in zip(inputs, arrays, strict=True):
            if isinstance(array, DeviceArray):
                fed = walker.tensors[value]
                assert isinstance(fed.storage, HostValue)
                walker.tensors[value] = fed_tensor(
                    walker.tape, fed.storage.slot, fed.dtype, fed.shape
                )
        walker.walk(self.nodes)
        results = [_result(walker, value, value in resident) for value in outputs]
        kept = {result.storage for result in results if result.storage}
        emitted = drop_unused(walker.emitted, kept)
        if self.fusion:
            emitted = fuse(emitted, kept, self.target)
        dispatches = [self._dispatch(each, walker) for each in emitted]
        steps = [each.step for each in emitted]
        bound = dict.fromkeys([*(s for each in dispatches for s in each.storages), *kept])
        stays = {result.storage for result in results if result.storage and result.resident}
        blocks = [
            _block_plan(walker, storage, results)
            for storage in bound
            if isinstance(storage, Fed | Cache) or storage in stays
        ]
        assignment = assign_buffers(steps, kept, stays, self.target)

        tape = walker.tape
        byte_sizes = {storage: tape.slot_of(storage.nbytes) for storage in assignment.buffers}
        sizes = [*byte_sizes.values(), *(word for each in dispatches for word in each.words)]
        names = {tensor.storage: value.name for value, tensor in reversed(walker.tensors.items())}
        uploads = {
            storage: names.get(storage) or "a value"
            for storage in assignment.buffers
            if isinstance(storage, HostValue)
        }
        wanted = [*sizes, *(each.slot for each in uploads), *(each.slot for each in results)]
        wanted += [slot for each in blocks for slot in each[1:] if slot is not None]
        can_fault = any(walker.fault_word in step.writes for step in steps)
        return Plan(
            tape.finish(wanted),
            dispatches,
            assignment,
            byte_sizes,
            uploads,
            results,
            blocks,
            walker.fault_word if can_fault else None,
            walker.faults,
            walker.tensors,
        )

    def _dispatch(self, emitted: Emitted, walker: Walker) -> Dispatch:
        step, target = emitted.step, self.target
        try:
            if not fits(step, target):
                largest = max(peek(storage.nbytes) for storage in (*step.reads, *step.writes))
                raise LimitError(
                    f"its tensors, the largest of {largest >> 20} MiB, do not fit the device's "
                    f"{target.storage_buffers} bindings of {target.binding_bytes >> 20} MiB"
                )
            call = build_call(step, target)
        except WgpuEpError as error:
            raise type(error)(f"{emitted.sources[-1]}: {error}") from None
        words = [walker.tape.slot_of(word) for word in call.words]
        return Dispatch(step, emitted.sources, emitted.stage, call.shader, call.storages, words)


def _result(walker: Walker, value: ir.Value, resident: bool) -> Result:
    tensor = walker.tensor(value)
    if not (resident and isinstance(tensor.storage, Cache) and tensor is tensor.storage.view):
        tensor = walker.output(value)
        borrowed = tensor.is_on_host or isinstance(tensor.storage, Fed | Cache)
        if resident and (borrowed or not tensor.is_whole):
            tensor = walker.map(tensor.dtype, tensor.shape, tensor.at())
    if tensor.is_on_host:
        return Result(tensor.dtype, None, walker.slot(tensor))
    return Result(tensor.dtype, tensor.storage, walker.slot(tensor.shape), resident)


def _block_plan(walker: Walker, storage: Storage, results: Sequence[Result]) -> BlockPlan:
    slot = walker.slot
    if isinstance(storage, Fed):
        return BlockPlan(storage, storage.slot, slot(True), slot(()))
    if isinstance(storage, Cache):
        return BlockPlan(
            storage, storage.past.slot, slot(storage.in_place), slot(storage.block_shape)
        )
    shape = next(result.slot for result in results if result.storage is storage)
    return BlockPlan(storage, None, slot(False), shape)
