"""Reads a model from a path, bytes or a ModelProto."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir

from wgpu_ep.errors import InputError, ModelError
from wgpu_ep.graph.functions import inline_functions

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

_LFS_HEADER = b"version https://git-lfs."


@dataclass(frozen=True)
class LoadedModel:
    model: ir.Model  # private to its holder, sorted, and with every node named
    label: str  # how messages refer to it
    files: tuple[Path, ...]  # the model file and its external data


def load_model(source: ModelSource) -> LoadedModel:
    if not isinstance(source, str | os.PathLike | bytes | onnx.ModelProto):
        raise InputError(f"a model is a path, bytes or a ModelProto, not {type(source).__name__}")
    label = os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"
    path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
    try:
        model = ir.from_proto(_parse(path.read_bytes() if path else source))
        inline_functions(model)
        data = _own_tensors(model, path)
        model.graph.sort()
        name_nodes(model.graph.all_nodes())
        _require_connected(model.graph)
    except OSError as error:
        raise ModelError(f"cannot read {label}: {error.strerror or error}") from error
    except Exception as error:
        raise ModelError(f"{label} is not a valid ONNX model: {_root_cause(error)}") from error
    return LoadedModel(model, label, (path, *sorted(data)) if path else ())


def name_nodes(nodes: Iterable[ir.Node]) -> None:
    """Give each node a name of its own, since errors and placement go by name."""
    taken: set[str] = set()
    for position, node in enumerate(nodes):
        name = node.name or f"{node.op_type}_{position}"
        while name in taken:
            name = f"{name}_{position}"
        node.name = name
        taken.add(name)


def operands(node: ir.Node) -> list[ir.Value]:
    """What a node reads: its inputs, and the values that its subgraphs take from outside."""
    read = [value for value in node.inputs if value is not None]
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            graph = attribute.as_graph()
            read += [v for inner in graph for v in operands(inner) if v.graph is not graph]
    return read


def _parse(content: object) -> onnx.ModelProto:
    if isinstance(content, bytes):
        if content.startswith(_LFS_HEADER):
            raise ValueError("it is a Git LFS pointer; fetch the real file with `git lfs pull`")
        if not content:
            raise ValueError("it is empty")
        try:
            content = onnx.load_model_from_string(content)
        except Exception:
            raise ValueError("it is truncated, damaged or in another format") from None
    if not isinstance(content, onnx.ModelProto) or not content.HasField("graph"):
        raise ValueError("it holds no graph")
    if not content.opset_import:
        raise ValueError("it names no opset, as happens when a file is truncated")
    return content


def _own_tensors(model: ir.Model, path: Path | None) -> set[Path]:
    """Copy every tensor into an array, which outlives the protobuf and changes to the files."""
    files: set[Path] = set()

    def own(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        try:
            if min(tensor.shape.numpy(), default=0) < 0:
                raise ValueError(f"its shape {tensor.shape} is negative")
            if isinstance(tensor, ir.StringTensor):
                return tensor
            if not isinstance(tensor, ir.ExternalTensor):
                return ir.Tensor(tensor.numpy(), name=tensor.name)
            files.add(file := _data_file(os.fspath(tensor.location), path))
            layout = tensor.offset, tensor.length, tensor.dtype
            if tensor.length not in (None, tensor.nbytes):
                raise ValueError(f"it has {tensor.length} bytes, but needs {tensor.nbytes}")
            if (tensor.offset or 0) + tensor.nbytes > file.stat().st_size:
                raise ValueError(f"its external data {file} is truncated")
            mapped = ir.ExternalTensor(file.resolve(), *layout, shape=tensor.shape, name="")
            return ir.Tensor(mapped.numpy().copy(), name=tensor.name)
        except (OSError, ValueError) as error:
            raise ValueError(f"tensor {tensor.name!r}: {error}") from None

    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = own(value.const_value)
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, own(attribute.as_tensor()))
    return files


def _data_file(location: str, model: Path | None) -> Path:
    if model is None:
        raise ValueError(f"its data is in {location!r}, so the model must be given as a path")
    file = model.parent / location
    folders = [model.parent.resolve(), model.resolve().parent]
    if model.is_symlink():
        # In a Hugging Face cache the model and its data are links into a repository's store of
        # blobs, or into the store that the cache's repositories share.
        for repository in (each for each in model.parents if each.name.startswith("models--")):
            folders += [(repository / "blobs").resolve(), (repository.parent / "blobs").resolve()]
    if not any(file.resolve().is_relative_to(folder) for folder in folders):
        raise ValueError(f"its external data {location!r} lies outside the model's folder")
    if not file.is_file():
        raise ValueError(f"its external data {file} is missing")
    return file


def _require_connected(graph: ir.Graph) -> None:
    for value in (*(value for node in graph for value in operands(node)), *graph.outputs):
        if not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise ValueError(f"nothing produces the value {value.name!r}")


def _root_cause(error: BaseException) -> BaseException:
    """onnx-ir wraps a fault once for each level of the protobuf that it was reading."""
    return _root_cause(error.__cause__) if error.__cause__ else error
