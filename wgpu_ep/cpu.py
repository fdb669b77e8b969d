"""Runs a partition on onnxruntime's CPU provider."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

from wgpu_ep.errors import InputError, ModelError, UnsupportedError
from wgpu_ep.graph.load import LoadedModel, operands
from wgpu_ep.options import CPU_PROVIDER
from wgpu_ep.partition import Partition
from wgpu_ep.plan.nodes import describe_refusals

_FATAL_ONLY = 4  # its errors reach the caller as exceptions, so they need not be logged too
_OPTIONAL_INPUTS_IR_VERSION = 4


class CpuProgram:
    def __init__(
        self, part: Partition, loaded: LoadedModel, session_options: Mapping[str, Any]
    ) -> None:
        self._part, self._model, self._session_options = part, loaded.model, session_options
        # A graph need not declare its inner types, so the session waits for the first values.
        self._session: Any = None
        self._label = f"{loaded.label}, from {part.nodes[0].source}"

    def run(self, feeds: Mapping[ir.Value, Any], outputs: Sequence[ir.Value]) -> list[Any]:
        try:
            self._session = self._session or self._open(feeds)
        except Exception as error:
            kind = UnsupportedError if isinstance(error, native.NotImplemented) else ModelError
            raise kind(f"{self._label}: onnxruntime cannot load it: {error}") from error
        named = {value.name: given for value, given in feeds.items()}
        try:
            return list(self._session.run([value.name for value in outputs], named))
        except Exception as error:
            raise InputError(f"{self._label}: onnxruntime cannot run it: {error}") from error

    def _open(self, feeds: Mapping[ir.Value, Any]) -> Any:
        part, model = self._part, self._model
        read = dict.fromkeys(value for bound in part.nodes for value in operands(bound.node))
        weights = [value.const_value for value in read if value.is_initializer()]
        graph = onnx.helper.make_graph(
            [ir.serde.serialize_node(bound.node) for bound in part.nodes],
            "partition",
            [_declare(value, feeds.get(value)) for value in part.inputs],
            [onnx.ValueInfoProto(name=value.name) for value in part.outputs],
            [ir.serde.serialize_tensor(weight) for weight in weights if weight is not None],
        )
        proto = onnx.helper.make_model(
            graph,
            ir_version=max(model.ir_version, _OPTIONAL_INPUTS_IR_VERSION),
            opset_imports=[onnx.helper.make_opsetid(*each) for each in model.opset_imports.items()],
        )
        return open_on_cpu(proto.SerializeToString(), **self._session_options)


def open_on_cpu(model: Path | bytes, **session_options: Any) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Otherwise uint8 x int8 products saturate on x86 without VNNI, enough to flip a classifier.
    options.add_session_config_entry("session.x64quantprecision", "1")
    for name, value in session_options.items():
        setattr(options, name, value)
    return onnxruntime.InferenceSession(model, options, [CPU_PROVIDER])


def require_known(parts: Sequence[Partition], loaded: LoadedModel) -> None:
    """Refuse at load the operators that onnxruntime does not have either."""
    known = _operators()
    nodes = (bound for part in parts for bound in part.nodes)
    unknown = [bound for bound in nodes if (bound.node.domain, bound.node.op_type) not in known]
    if listed := describe_refusals(unknown):
        raise UnsupportedError(
            f"{loaded.label} has operators that neither the GPU nor onnxruntime can run:{listed}"
        )


@functools.cache
def _operators() -> frozenset[tuple[str, str]]:
    return frozenset((schema.domain, schema.name) for schema in native.get_all_operator_schema())


def _declare(value: ir.Value, given: Any) -> onnx.ValueInfoProto:
    declared = value.type
    if declared is None and isinstance(given, list):
        declared = ir.SequenceType(ir.TensorType(ir.DataType.from_numpy(given[0].dtype)))
    elif declared is None:
        declared = ir.TensorType(ir.DataType.from_numpy(given.dtype))
    return ir.serde.serialize_value(ir.Value(name=value.name, type=declared))
