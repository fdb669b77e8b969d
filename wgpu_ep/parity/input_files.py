"""Reads a model's inputs from files, or makes them from text."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from wgpu_ep.dtypes import Array
from wgpu_ep.errors import InputError
from wgpu_ep.models.catalogue import open_checkpoint
from wgpu_ep.models.tokenizer import Tokenizer
from wgpu_ep.parity.inputs import make_inputs, required

_FORMS = "give FILE.npz, FILE.json, NAME=FILE.npy or an ONNX test_data_set folder"


def read_inputs(sources: Sequence[str], model: ir.Model) -> dict[str, Any]:
    """The inputs in all of these files, not yet checked against the model."""
    names = [value.name or "" for value in required(model)]
    inputs: dict[str, Any] = {}
    for source in sources:
        try:
            found = _read(source, names)
        except OSError as error:
            raise InputError(f"cannot read {source}: {error.strerror or error}") from error
        except Exception as error:  # each of four parsers has errors of its own
            raise InputError(f"cannot read {source}: {error}") from error
        if twice := sorted(inputs.keys() & found.keys()):
            raise InputError(f"input {twice[0]!r} is given a second time in {source}")
        inputs |= found
    return inputs


def _read(source: str, names: Sequence[str]) -> dict[str, Any]:
    path = Path(source)
    if path.is_dir():
        return _read_data_set(path, names)
    match path.suffix.lower():
        case ".npz":
            with zipfile.ZipFile(path) as archive:
                return {
                    member.removesuffix(".npy"): np.lib.format.read_array(archive.open(member))
                    for member in archive.namelist()
                }
        case ".json":
            inputs = json.loads(path.read_bytes())
            if not isinstance(inputs, dict):
                raise ValueError('it must hold an object, such as {"input_ids": [[1, 2]]}')
            return inputs
        case ".npy" if "=" in source:
            name, _, file = source.partition("=")
            with Path(file).expanduser().open("rb") as stream:
                return {name: np.lib.format.read_array(stream)}
    raise ValueError(_FORMS)


def _read_data_set(folder: Path, names: Sequence[str]) -> dict[str, Array]:
    """A tensor without a name is the model's input of the same number."""
    inputs = {}
    for file in folder.glob("input_*.pb"):
        tensor, number = onnx.load_tensor(file), int(file.stem.removeprefix("input_"))
        if not tensor.name and number >= len(names):
            raise ValueError(f"it has {file.name}, but the model has {len(names)} inputs")
        inputs[tensor.name or names[number]] = numpy_helper.to_array(tensor, str(folder))
    if names and not inputs:
        raise ValueError(f"it holds no input_0.pb; {_FORMS}")
    return inputs


def text_inputs(
    texts: Sequence[str], tokenizer: str | Path, model: ir.Model, seed: int
) -> dict[str, Array]:
    """One row for each text, padded on the right, and an empty past."""
    if "input_ids" not in (value.name for value in required(model)):
        raise InputError("the model has no input 'input_ids' to take a text")
    encoder = Tokenizer(open_checkpoint(tokenizer))
    rows = [encoder.encode(text) for text in texts]
    if not all(rows):
        raise InputError("a text has no tokens")
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    made = make_inputs(model, {"batch": len(rows), "sequence": mask.shape[1]}, seed)
    return {name: known.get(name, array).astype(array.dtype) for name, array in made.items()}
