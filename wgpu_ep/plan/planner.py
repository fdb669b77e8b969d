"""Builds a plan: the dispatches of a graph, for every input that passes the plan's guards."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from wgpu_ep.dtypes import Array, DType
from wgpu_ep.errors import LimitError, WgpuEpError
from wgpu_ep.lowering import Emitted, Source
from wgpu_ep.passes import Pass
from wgpu_ep.plan.buffers import Assignment, assign_buffers
from wgpu_ep.plan.fusion import drop_unused, fuse
from wgpu_ep.plan.nodes import BoundNode
from wgpu_ep.plan.walker import Walker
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


@dataclass(frozen=True, eq=False)
class Plan:
    recording: Recording
    dispatches: list[Dispatch]
    assignment: Assignment
    byte_sizes: dict[Storage, int]  # tape slots, for each storage in the assignment
    uploads: dict[HostValue, str]  # with the name that an error gives them
    results: list[Result]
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
        self, inputs: Sequence[ir.Value], arrays: Sequence[Array], outputs: Sequence[ir.Value]
    ) -> Plan:
        walker = Walker(inputs, arrays, self.target, self.constants)
        walker.walk(self.nodes)
        tensors = [walker.output(value) for value in outputs]
        results = [
            Result(tensor.dtype, None, walker.slot(tensor))
            if tensor.is_on_host
            else Result(tensor.dtype, tensor.storage, walker.slot(tensor.shape))
            for tensor in tensors
        ]
        kept = [result.storage for result in results if result.storage]
        emitted = drop_unused(walker.emitted, kept)
        if self.fusion:
            emitted = fuse(emitted, kept, self.target)
        dispatches = [self._dispatch(each, walker) for each in emitted]
        steps = [each.step for each in emitted]
        assignment = assign_buffers(steps, kept, self.target)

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
        can_fault = any(walker.fault_word in step.writes for step in steps)
        return Plan(
            tape.finish(wanted),
            dispatches,
            assignment,
            byte_sizes,
            uploads,
            results,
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
