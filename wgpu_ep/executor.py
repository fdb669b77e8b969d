"""Runs a model's partitions in turn, and moves to the CPU the nodes that the GPU refuses."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx_ir as ir

from wgpu_ep.devices import open_device
from wgpu_ep.dtypes import is_supported
from wgpu_ep.errors import DeviceError, FallbackWarning, UnsupportedError
from wgpu_ep.feeds import is_tensor
from wgpu_ep.gpu import timers
from wgpu_ep.gpu.device import Device
from wgpu_ep.graph.load import LoadedModel, name_nodes, operands
from wgpu_ep.graph.rewrites.fused import unfuse
from wgpu_ep.options import CPU_PROVIDER
from wgpu_ep.partition import Partition, constant_nodes, partition
from wgpu_ep.plan.nodes import BoundNode, bind_nodes, describe_refusals
from wgpu_ep.program import Program
from wgpu_ep.settings import Settings

if TYPE_CHECKING:
    from wgpu_ep.cpu import CpuProgram

# Stands in for `Program.run`.
Runner: TypeAlias = Callable[
    [Program, dict[ir.Value, Any], Sequence[ir.Value], Sequence[ir.Value]], list[Any]
]


class Executor:
    """One placement of a graph's nodes. A new placement or a new device takes a new executor."""

    def __init__(self, nodes: Sequence[BoundNode], loaded: LoadedModel, settings: Settings) -> None:
        graph, self._loaded = loaded.model.graph, loaded
        self.nodes = _restored(nodes, graph) if any(bound.refusal for bound in nodes) else nodes
        self.warned = settings.providers == (CPU_PROVIDER,)
        self.outputs = list(graph.outputs)
        self.named_outputs = {value.name: value for value in self.outputs}
        self.partitions = partition(self.nodes, graph)
        self._steps: list[tuple[Partition, Program | CpuProgram]] = []
        self.programs: list[Program] = []
        if on_cpu := [part for part in self.partitions if part.provider == CPU_PROVIDER]:
            from wgpu_ep import cpu

            cpu.require_known(on_cpu, loaded)
        for part in self.partitions:
            if part.provider == CPU_PROVIDER:
                self._steps.append((part, cpu.CpuProgram(part, loaded, settings.cpu)))
                continue
            fusion = settings.options.fusion == "on"
            self.programs.append(Program(part.nodes, open_device(settings.options), fusion))
            self._steps.append((part, self.programs[-1]))
            for value in part.inputs:
                # A plan trusts the sizes that its inputs declare, and nothing has checked these.
                if not value.is_graph_input():
                    value.shape = None
        for program in self.programs:
            # A busy device frees dropped buffers by itself, at its next submit.
            free = functools.partial(_free, program.device, program.memory.release)
            weakref.finalize(program, program.device.if_idle, free).atexit = False
        # The program that is the whole model, if a run can go straight to it.
        self.whole = None if on_cpu or not all(map(is_tensor, graph.inputs)) else self.programs[0]

    @property
    def lost(self) -> bool:
        return bool(self.programs) and self.programs[0].device.lost

    def run(
        self,
        feeds: dict[ir.Value, Any],
        outputs: Sequence[ir.Value],
        resident: Sequence[ir.Value],
        runner: Runner = Program.run,
    ) -> list[Any]:
        """The outputs in `resident` stay on the GPU, if the whole model runs there."""
        if self.whole:
            return runner(self.whole, feeds, outputs, resident)
        wanted = set(outputs)
        for part in reversed(self.partitions):
            if not wanted.isdisjoint(part.outputs):
                wanted.update(part.inputs)
        values = dict(feeds)
        for part, program in self._steps:
            if results := [value for value in part.outputs if value in wanted and value.producer()]:
                given = {value: values[value] for value in part.inputs if value in values}
                if isinstance(program, Program):
                    arrays = runner(program, _tensors(part, given), results, ())
                else:
                    arrays = program.run(given, results)
                values.update(zip(results, arrays, strict=True))
        return [
            values[value] if value.producer() else _pass_through(value, feeds) for value in outputs
        ]

    def after_refusal(self, error: UnsupportedError) -> list[BoundNode]:
        """The nodes, with a refusal on the one that failed to lower. Raises if there is none."""
        message = str(error)
        allowed = (bound for bound in self.nodes if not bound.refusal)
        failed = next((b for b in allowed if message.startswith(f"{b.source}: ")), None)
        if failed is None:
            raise error
        reason = message.removeprefix(f"{failed.source}: ")
        reasons = _foreign_types(self.nodes, self._loaded.model, failed) | {failed.node: reason}
        return [
            replace(bound, refusal=f"{bound.source.op_type} ({reasons[bound.node]})")
            if bound.node in reasons and not bound.refusal
            else bound
            for bound in self.nodes
        ]

    def warn(self, stacklevel: int) -> None:
        """Name the operators on the CPU, the first time that this is called."""
        warned, self.warned = self.warned, True
        if not warned and (refusals := describe_refusals(self.nodes)):
            count = sum(bool(bound.refusal) for bound in self.nodes)
            warnings.warn(
                f"{self._loaded.label}: {count} of {len(self.nodes)} nodes run on the CPU, "
                f"because the GPU cannot run:{refusals}",
                FallbackWarning,
                stacklevel=stacklevel + 1,
            )

    def close(self) -> None:
        for program in self.programs:
            _free(program.device, program.close)
        self._steps = [step for step in self._steps if isinstance(step[1], Program)]


def _free(device: Device, release: Callable[[], None]) -> None:
    # After a fork or the loss of the device there is nothing left to free.
    with contextlib.suppress(DeviceError), device.using():
        release()
        # Dawn hands memory back only at a submit after its queue has drained. On wgpu a finalizer
        # must not wait: it can be running on the very thread that ends the wait.
        if device.adapter.runtime == "dawn":
            timers.wait(device)
        device.flush()


def _restored(nodes: Sequence[BoundNode], graph: ir.Graph) -> list[BoundNode]:
    """Undo the rewrites of nodes that may go to onnxruntime, which knows only the originals."""
    constant = constant_nodes(nodes)
    for bound in nodes:
        if bound.refusal or bound.node in constant:
            unfuse(bound.node)
    name_nodes(graph)
    refusals = {bound.node: bound.refusal for bound in nodes}
    return [
        replace(bound, refusal=refusals.get(bound.node) or bound.refusal)
        for bound in bind_nodes(graph, graph.opset_imports)
    ]


def _pass_through(value: ir.Value, feeds: Mapping[ir.Value, Any]) -> Any:
    """An output of the graph that is also one of its inputs or weights."""
    weight = value.const_value
    return copy.deepcopy(feeds[value] if value in feeds or weight is None else np.asarray(weight))


def _tensors(part: Partition, given: Mapping[ir.Value, Any]) -> dict[ir.Value, Any]:
    others = {value for value, array in given.items() if not hasattr(array, "dtype")}
    others |= {value for value in given if not is_tensor(value)}
    for bound in part.nodes if others else ():
        if not others.isdisjoint(operands(bound.node)):
            raise UnsupportedError(f"{bound.source}: it reads a value that is not a tensor")
    return {value: array for value, array in given.items() if value not in others}


def _foreign_types(
    nodes: Sequence[BoundNode], model: ir.Model, failed: BoundNode
) -> dict[ir.Node, str]:
    """If a type that the GPU lacks is at fault, every node that computes in that type.

    Finding them one failed run at a time would take a deep float64 model minutes.
    """
    from onnx_ir.passes.common import ShapeInferencePass

    typed = ShapeInferencePass(check_type=False, strict_mode=False)(model.clone()).model
    types = {name: v.dtype for name, v in ir.convenience.create_value_mapping(typed.graph).items()}

    def foreign(node: ir.Node) -> set[ir.DataType]:
        found = (types.get(value.name or "") for value in (*operands(node), *node.outputs))
        return {dtype for dtype in found if dtype and not is_supported(dtype.numpy())}

    at_fault, constant = foreign(failed.node), constant_nodes(nodes)
    return {
        bound.node: f"the GPU has no {min(shared).numpy()} type"
        for bound in nodes
        if bound.node not in constant and (shared := at_fault & foreign(bound.node))
    }
