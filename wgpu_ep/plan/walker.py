"""Walks a graph in order and lowers each node, on inputs whose free sizes are traced."""

import functools
import math
import operator
from collections.abc import Hashable, Sequence

import onnx_ir as ir

from wgpu_ep.dtypes import Array, word_kind
from wgpu_ep.errors import ModelError, UnsupportedError, WgpuEpError
from wgpu_ep.lowering import Lowering, Source, count_elements
from wgpu_ep.passes import Map
from wgpu_ep.plan.copies import Copy
from wgpu_ep.plan.nodes import BoundNode, Subgraph
from wgpu_ep.target import Target
from wgpu_ep.tensor import HostValue, Tensor
from wgpu_ep.tracing import Tape

_RELABELLING = {"Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


class Walker(Lowering):
    def __init__(
        self,
        inputs: Sequence[ir.Value],
        arrays: Sequence[Array],
        target: Target,
        constants: dict[Hashable, Tensor],
    ) -> None:
        super().__init__(Tape(arrays), target, constants)
        self._operands: Sequence[ir.Value | None] = ()
        self._named_sizes: dict[str, int] = {}
        self.tensors = {
            value: self._input(position, value, array)
            for position, (value, array) in enumerate(zip(inputs, arrays, strict=True))
        }

    def _input(self, position: int, value: ir.Value, array: Array) -> Tensor:
        declared = [None] * array.ndim if value.shape is None else list(value.shape)
        shape = []
        for axis, dimension in enumerate(declared):
            if isinstance(dimension, int) and dimension >= 0:
                shape.append(dimension)
                continue
            size = self.tape.dimension(position, axis)
            if size == 0:
                size = 0
            elif name := getattr(dimension, "value", None):
                # Axes of one name usually agree, but onnxruntime does not insist.
                namesake = self._named_sizes.setdefault(name, size)
                size = namesake if namesake == size else size
            shape.append(size)
        slot = self.tape.apply(operator.getitem, Tape.ARRAYS, self.tape.literal(position))
        return Tensor.over(HostValue(array.dtype, math.prod(shape), slot), shape)

    def tensor(self, value: ir.Value) -> Tensor:
        if value not in self.tensors:
            if value.const_value is None:
                raise ModelError(f"nothing produces the value {value.name!r}")
            array = value.const_value.numpy()
            self.tensors[value] = self.constant(array, array.dtype, key=value)
        return self.tensors[value]

    def name_of(self, tensor: Tensor) -> str:
        value = next((v for v in self._operands if v and self.tensors[v] is tensor), None)
        while value and (node := value.producer()) and node.op_type in _RELABELLING:
            value = node.inputs[0]
        return repr(value.name) if value else "an input"

    def dense(self, tensor: Tensor) -> Tensor:
        if tensor.is_dense or tensor.is_on_host:
            return super().dense(tensor)
        storage = Copy(tensor.dtype, count_elements(tensor.shape), tensor)
        out = Tensor.over(storage, tensor.shape)
        self.emit(Map.into(out, tensor.at().to(word_kind(tensor.dtype))))
        return out

    def output(self, value: ir.Value) -> Tensor:
        """A graph output, in the order that it is read back."""
        self.source = Source(value.name or "", "output", (), 0)
        tensor = self.tensor(value)
        return tensor if tensor.is_on_host else self.dense(tensor)

    def walk(self, nodes: Sequence[BoundNode]) -> None:
        for bound in nodes:
            self.source = bound.source
            try:
                self._lower(bound)
            except WgpuEpError as error:
                raise type(error)(f"{bound.source}: {error}") from None
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                raise ModelError(f"{bound.source} is malformed: {error}") from error

    def _lower(self, bound: BoundNode) -> None:
        assert bound.operator is not None
        self._operands = bound.node.inputs
        inputs = [None if value is None else self.tensor(value) for value in bound.node.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {
            name: functools.partial(self._call, value, inputs)
            if isinstance(value, Subgraph)
            else value
            for name, value in bound.attributes.items()
        }
        result = bound.operator.lower(self, *inputs, **attributes)
        results = [result] if isinstance(result, Tensor) else list(result)
        for position, value in enumerate(bound.node.outputs):
            if position < len(results) and results[position] is not None:
                self.tensors[value] = results[position]
            elif value.uses() or value.is_graph_output():
                raise UnsupportedError(f"output {position} ({value.name!r}) is not supported")

    def _call(self, subgraph: Subgraph, inputs: Sequence[Tensor | None]) -> list[Tensor]:
        """Lower a subgraph in place. It may name the node's inputs, or any outer value."""
        caller = self.source, self._operands
        pairs = zip(subgraph.graph.inputs, inputs, strict=False)
        self.tensors.update((value, tensor) for value, tensor in pairs if tensor is not None)
        self.walk(subgraph.nodes)
        self.source, self._operands = caller
        return [self.tensor(value) for value in subgraph.graph.outputs]
