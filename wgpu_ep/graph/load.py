"""Reads a model from a path, bytes or a ModelProto."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from wgpu_ep.errors import ModelError

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto


@dataclass(frozen=True)
class LoadedModel:
    model: ir.Model  # private to its holder, sorted, and with every node named
    label: str  # how messages refer to it
    files: tuple[Path, ...]  # the model file and its external data


def load_model(source: ModelSource) -> LoadedModel:
    label = os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"
    try:
        proto, files = _read(source)
        if not proto.HasField("graph"):
            raise ValueError("it holds no graph")
        model = ir.from_proto(proto)
        model.graph.sort()
        # Arrays of our own free the protobuf, and outlive later changes to it.
        for value in model.graph.initializers.values():
            if value.const_value is not None:
                value.const_value = ir.Tensor(value.const_value.numpy(), name=value.name)
    except OSError as error:
        raise ModelError(f"cannot read {label}: {error.strerror or error}") from error
    except Exception as error:
        raise ModelError(f"{label} is not a valid ONNX model: {error}") from error
    for position, node in enumerate(ir.traversal.RecursiveGraphIterator(model.graph)):
        node.name = node.name or f"{node.op_type}_{position}"
    return LoadedModel(model, label, files)


def _read(source: ModelSource) -> tuple[onnx.ModelProto, tuple[Path, ...]]:
    if isinstance(source, onnx.ModelProto):
        return source, ()
    if isinstance(source, bytes):
        return onnx.load_model_from_string(source), ()
    path = Path(source).absolute()
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    external = filter(uses_external_data, proto.graph.initializer)
    data = {path.parent / ExternalDataInfo(tensor).location for tensor in external}
    onnx.load_external_data_for_model(proto, str(path.parent))
    return proto, (path, *sorted(data))
