"""The model as the reference sees it: a list of nodes, and weights that are plain arrays.

Any set of its nodes can be written as a model of its own, without copying the other weights.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from wgpu_ep.dtypes import Array

_READS_ONLY_SHAPE = ("Shape", "Size")


@dataclass(frozen=True, eq=False)
class Node:
    proto: onnx.NodeProto
    position: int
    reads: tuple[str, ...]  # its inputs, and what its subgraphs take from outside

    @property
    def writes(self) -> list[str]:
        return [name for name in self.proto.output if name]


class FlatGraph:
    def __init__(self, model: ir.Model) -> None:
        self.nodes: list[Node] = []
        self.weights: dict[str, Array] = {}
        self.producers: dict[str, Node] = {}
        self.outputs = [value.name or "" for value in model.graph.outputs]
        self._header = onnx.ModelProto(
            # Before version 4, every initializer had to be an input too.
            ir_version=max(model.ir_version, 4),
            opset_import=[helper.make_opsetid(*each) for each in model.opset_imports.items()],
            functions=[ir.to_proto(function) for function in model.functions.values()],
        )

    def add_weights(self, graph: ir.Graph) -> None:
        for name, value in graph.initializers.items():
            if value.const_value is not None:
                self.weights[name] = value.const_value.numpy()

    def append(self, proto: onnx.NodeProto) -> None:
        node = Node(proto, len(self.nodes), tuple(dict.fromkeys(_reads(proto))))
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(node.writes, node))

    def used_values(self) -> list[str]:
        """What the nodes compute, less the optional outputs that nothing reads."""
        used = {*self.outputs, *(name for node in self.nodes for name in node.reads)}
        return [name for name in self.producers if name in used]

    def behind(self, name: str, known: Container[str] = (), *, shapes: bool = False) -> list[Node]:
        """The nodes that compute a value from the `known` ones, in order.

        Those that lead only to a Shape are left out, unless `shapes` is set.
        """
        found, pending = {self.producers[name]}, [self.producers[name]]
        while pending:
            node = pending.pop()
            if node.proto.op_type in _READS_ONLY_SHAPE and not shapes:
                continue
            for read in node.reads:
                source = self.producers.get(read)
                if source and read not in known and source not in found:
                    found.add(source)
                    pending.append(source)
        return sorted(found, key=lambda node: node.position)

    def model(
        self,
        nodes: Iterable[onnx.NodeProto],
        inputs: Mapping[str, Array],
        constants: Mapping[str, Array],
        outputs: Iterable[onnx.ValueInfoProto],
    ) -> onnx.ModelProto:
        """Some nodes as a model with this one's opsets."""
        declared = [declare(name, array) for name, array in inputs.items()]
        weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
        model = onnx.ModelProto()
        model.CopyFrom(self._header)
        model.graph.CopyFrom(helper.make_graph([*nodes], "excerpt", declared, [*outputs], weights))
        return model


def declare(name: str, array: Array) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element, array.shape)


def edges(nodes: Sequence[Node]) -> list[str]:
    """What some nodes read, but do not compute."""
    own = {name for node in nodes for name in node.writes}
    return list(dict.fromkeys(name for node in nodes for name in node.reads if name not in own))


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in _reads(inner)]
        read += [value.name for value in graph.output]
        yield from (name for name in read if name not in own)
