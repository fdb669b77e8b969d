"""Every value of a model, as onnxruntime's CPU provider computes it."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from wgpu_ep.dtypes import Array
from wgpu_ep.errors import InputError, ModelError
from wgpu_ep.graph.load import LoadedModel
from wgpu_ep.parity import corrections
from wgpu_ep.parity.flat_graph import FlatGraph, Node, declare, edges

Runner: TypeAlias = Callable[[Mapping[str, Array]], list[Array]]


class Reference:
    def __init__(self, loaded: LoadedModel, feeds: Mapping[str, Array]) -> None:
        _refuse_empty_batch(loaded.model, feeds)
        self.graph = FlatGraph(loaded.model)
        self.computed: dict[str, Array] = {}
        self.values = ChainMap(self.computed, dict(feeds), self.graph.weights)
        self.notes: list[str] = []
        self._label, self.feeds = loaded.label, feeds
        self._unsigned: set[Node] = set()
        self._flatten(loaded.model.graph)
        self._compute(self.graph.nodes, self.graph.used_values())
        if corrections.reference_saturates():
            # The first run has shown the type of each operand.
            nodes = self.graph.nodes
            self._unsigned = {n for n in nodes if corrections.can_saturate(n.proto, self.values)}
            if self._unsigned:
                self.notes.append(corrections.SATURATION_NOTE)
                self.computed.clear()
                self._compute(nodes, self.graph.used_values())

    def protos(self, nodes: Iterable[Node]) -> list[onnx.NodeProto]:
        """The nodes as onnxruntime must be given them."""
        return [
            proto
            for node in nodes
            for proto in (
                corrections.with_unsigned_weight(node.proto)
                if node in self._unsigned
                else [node.proto]
            )
        ]

    def runner(
        self, protos: Sequence[onnx.NodeProto], inputs: Iterable[str], outputs: Sequence[str]
    ) -> Runner:
        """A function from changed inputs to outputs. Weights are fed too, so none is copied."""
        arrays = {name: self.values[name] for name in inputs}
        # onnxruntime cannot be fed a type that NumPy lacks, such as int4.
        fed = {name: a for name, a in arrays.items() if a.dtype.type.__module__ == "numpy"}
        fixed = {name: array for name, array in arrays.items() if name not in fed}
        wanted = [onnx.ValueInfoProto(name=name) for name in outputs]
        try:
            session = corrections.open_reference(self.graph.model(protos, fed, fixed, wanted))
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise ModelError(f"onnxruntime cannot load {self._label}: {error}") from error

        def run(changed: Mapping[str, Array]) -> list[Array]:
            try:
                return list(session.run(None, {**fed, **changed}))
            except Exception as error:
                raise InputError(f"onnxruntime cannot run {self._label}: {error}") from error

        return run

    def save(self, positions: Sequence[int], output: str, folder: Path) -> None:
        """Write some nodes as a model, with their inputs and result as an ONNX test data set."""
        nodes = [self.graph.nodes[position] for position in positions]
        constant = set(self.graph.weights) - set(self.feeds)
        for node in self.graph.nodes:
            if constant.issuperset(node.reads):
                constant.update(node.writes)
        arrays = {name: self.values[name] for name in edges(nodes)}
        inputs = {name: array for name, array in arrays.items() if name not in constant}
        weights = {name: array for name, array in arrays.items() if name in constant}
        result = {output: self.values[output]}
        protos = [node.proto for node in nodes]
        model = self.graph.model(protos, inputs, weights, [declare(output, result[output])])

        data = folder / "test_data_set_0"
        data.mkdir(parents=True, exist_ok=True)
        for stale in data.glob("input_*.pb"):
            stale.unlink()
        onnx.save(model, folder / "model.onnx")
        for kind, tensors in (("input", inputs), ("output", result)):
            for number, (name, array) in enumerate(tensors.items()):
                onnx.save_tensor(numpy_helper.from_array(array, name), data / f"{kind}_{number}.pb")

    def _compute(self, nodes: Sequence[Node], names: Sequence[str]) -> None:
        if names:
            results = self.runner(self.protos(nodes), edges(nodes), names)({})
            self.computed.update(zip(names, results, strict=True))

    def _flatten(self, graph: ir.Graph) -> None:
        """Put the branch that an If takes in its place: a subgraph's values cannot be asked for."""
        self.graph.add_weights(graph)
        for node in graph:
            if branch := self._branch_taken(node):
                self._flatten(branch)
                for inner, outer in zip(branch.outputs, node.outputs, strict=True):
                    if inner.name != outer.name:
                        names = [inner.name or ""], [outer.name or ""]
                        label = f"{node.name}: {outer.name}"
                        self.graph.append(helper.make_node("Identity", *names, name=label))
                continue
            proto = ir.to_proto(node)
            if corrections.drop_accuracy_level(proto) and not self.notes:
                self.notes.append(corrections.ACCURACY_NOTE)
            self.graph.append(proto)

    def _branch_taken(self, node: ir.Node) -> ir.Graph | None:
        if node.op_identifier() != ("", "If", "") or node.inputs[0] is None:
            return None
        condition = node.inputs[0].name or ""
        if condition not in self.values:
            self._compute(self.graph.behind(condition, self.values, shapes=True), [condition])
        taken = "then_branch" if self.values[condition].all() else "else_branch"
        branch = node.attributes[taken].as_graph()
        own = [*branch.initializers, *(value.name for inner in branch for value in inner.outputs)]
        # Two Ifs may use one name for different values. The second is then checked as a whole.
        clashes = any(name in self.graph.producers or name in self.values for name in own)
        return None if clashes else branch


def _refuse_empty_batch(model: ir.Model, feeds: Mapping[str, Array]) -> None:
    """onnxruntime's attention kernels divide by the batch size, which ends the process."""
    if any(node.op_type.endswith("Attention") for node in model.graph.all_nodes()):
        for name, array in feeds.items():
            if array.shape[:1] == (0,):
                raise InputError(
                    f"input {name!r} is an empty batch, on which onnxruntime cannot run attention"
                )
