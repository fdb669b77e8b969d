"""Makes seeded inputs that a model accepts, from the names and uses of its inputs."""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from wgpu_ep.dtypes import Array
from wgpu_ep.errors import InputError
from wgpu_ep.lowering import MOST_ELEMENTS
from wgpu_ep.tensor import describe

# Each alias stands for every free axis of that meaning, whatever the model calls it.
_DEFAULT_SIZES = {"batch": 1, "sequence": 32, "past": 0}
_IMAGE_SIZES = {"channels": 3, "side": 224}
_MEANINGS = {
    "batch": r"batch|^[bn]$",
    "total": r"total",
    "past": r"past",
    "channels": r"channel",
    "side": r"height|width",
    "sequence": r"seq|length|token",
}
_PASSING_IDS_ON = {"Cast", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
# For each operator that looks rows up: the position of its table, by the position of the ids.
_TABLES = {
    "Gather": {1: 0},
    "GatherBlockQuantized": {1: 0},
    "EmbedLayerNormalization": {0: 2, 1: 4, 8: 3},
    "QEmbedLayerNormalization": {0: 2, 1: 4},
}


def make_inputs(
    model: ir.Model, dims: Mapping[str, int], seed: int, *, padded: bool = False
) -> dict[str, Array]:
    """An array for each required input.

    `dims` sizes the free axes, by the model's own names or by "batch", "sequence" and "past".
    With `padded`, every row of a mask but the first ends in some padding.
    """
    if seed < 0:
        raise InputError(f"the seed is {seed}, but must not be negative")
    sizes = Sizes(model, dims)
    random = np.random.default_rng(seed)
    return {value.name or "": _fill(value, sizes, random, padded) for value in required(model)}


def make_test_inputs(model: ir.Model, dims: Mapping[str, int], seed: int) -> dict[str, Array]:
    """`make_inputs`, at sizes that exercise a model: a padded batch, and a past if it takes one."""
    defaults = {"batch": 2, "past": 8}
    if any(node.op_type == "GroupQueryAttention" for node in model.graph.all_nodes()):
        # onnxruntime lets several tokens follow a past only in a batch of one.
        asked = Sizes(model, dims)
        defaults = {"past": 8} if asked.batch == 1 else {}
    return make_inputs(model, {**defaults, **dims}, seed, padded=True)


def required(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if value.const_value is None]


def is_past(value: ir.Value) -> bool:
    return "past" in (value.name or "").lower() and len(value.shape or ()) >= 3


class Sizes:
    """The size of each axis of a model's inputs."""

    def __init__(self, model: ir.Model, dims: Mapping[str, int]) -> None:
        inputs = required(model)
        named = {name for value in inputs for size in value.shape or () for name in _terms(size)}
        for name, size in dims.items():
            if name not in named and name not in _DEFAULT_SIZES:
                known = ", ".join(sorted({*named, *_DEFAULT_SIZES}))
                raise InputError(f"the model has no dimension {name!r}; choose from {known}")
            if size < 0:
                raise InputError(f"dimension {name!r} is {size}, but must not be negative")
        self._named = dims
        # A model's own name for a batch or a length also sizes the masks and positions to match.
        implied = {_meaning(name): size for name, size in dims.items() if "encoder" not in name}
        self._meant = {**_DEFAULT_SIZES, **implied, **_IMAGE_SIZES}
        self._guesses: dict[str, str] = {}  # so that one name is one size wherever it stands
        self.batch = self._meant["batch"]
        self.past = self._meant["past"] if any(map(is_past, inputs)) else 0
        self.total = self._meant.setdefault("total", self.past + self._meant["sequence"])

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        if value.shape is None:
            raise InputError(f"the model gives no shape for input {value.name!r}; supply it")
        shape = tuple(self._size(value, axis, size) for axis, size in enumerate(value.shape))
        if math.prod(size or 1 for size in shape) > MOST_ELEMENTS:
            raise InputError(
                f"input {value.name!r} would have shape {describe(shape)}, "
                f"which is past the limit of {MOST_ELEMENTS} elements"
            )
        return shape

    def _size(self, value: ir.Value, axis: int, size: int | ir.SymbolicDim) -> int:
        if isinstance(size, int) and size >= 0:
            return size
        guess = _meaning_by_position(value, axis)
        terms = _terms(size)
        return sum(self._term(term, guess) for term in terms) if terms else self._meant[guess]

    def _term(self, name: str, guess: str) -> int:
        if name.isdecimal():
            return int(name)
        meaning = _meaning(name) or self._guesses.setdefault(name, guess)
        return self._named.get(name, self._meant[meaning])


def _terms(size: int | ir.SymbolicDim) -> list[str]:
    """Exporters write the length of a mask as a sum, such as "past_length + length"."""
    name = None if isinstance(size, int) else size.value
    return [term.strip() for term in name.split("+")] if name else []


def _meaning(name: str) -> str:
    found = (meaning for meaning, mark in _MEANINGS.items() if re.search(mark, name.lower()))
    return next(found, "")


def _meaning_by_position(value: ir.Value, axis: int) -> str:
    rank, name = len(value.shape or ()), (value.name or "").lower()
    if is_past(value):
        return "past" if axis == rank - 2 else "batch"
    if axis == 0:
        return "batch"
    if "mask" in name and "encoder" not in name and axis == rank - 1:
        return "total"
    if rank == 4 and re.search("pixel|image", name):
        return "channels" if axis == 1 else "side"
    return "sequence"


def _fill(value: ir.Value, sizes: Sizes, random: np.random.Generator, padded: bool) -> Array:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.STRING:
        raise InputError(f"input {value.name!r} is not a tensor of numbers; supply it")
    shape, name = sizes.shape(value), (value.name or "").lower()
    dtype = value.type.dtype.numpy()
    array: Array | int
    if "mask" in name and shape:
        array = _mask(shape, random, sizes.past if shape[-1] == sizes.total else 0, padded)
    elif name == "use_cache_branch":
        array = sizes.past > 0
    elif dtype.kind == "b":
        array = random.integers(2, size=shape)
    elif dtype.kind not in "iu":
        array = random.standard_normal(shape, np.float32)
    elif "position" in name and shape:
        array = sizes.past + np.arange(shape[-1])
    elif name == "seqlens_k":
        array = sizes.total - 1
    elif name.endswith("sequence_length"):
        array = sizes.past if "past" in name else sizes.total
    elif (rows := min(_table_rows(value), default=0)) or dtype.itemsize > 1:
        # Every table has a row 0, and most have a row 1.
        array = random.integers(rows or 2, size=shape)
    else:
        array = random.integers(256, size=shape)
    return np.broadcast_to(array, shape).astype(dtype, order="C")


def _mask(shape: tuple[int, ...], random: np.random.Generator, past: int, padded: bool) -> Array:
    if len(shape) == 1 or not padded or shape[-1] <= past:
        return np.ones(shape, bool)
    lengths = random.integers(past + 1, max(shape[-1], past + 2), size=shape[0])
    lengths[:1] = shape[-1]
    return np.arange(shape[-1]) < lengths.reshape(-1, *[1] * (len(shape) - 1))


def _table_rows(ids: ir.Value) -> Iterator[int]:
    """The number of rows in each table that these ids index."""
    for node, position in ids.uses():
        if node.op_type in _PASSING_IDS_ON and position == 0:
            yield from _table_rows(node.outputs[0])
        elif (at := _TABLES.get(node.op_type, {}).get(position)) is not None:
            table = node.inputs[at]
            while table and table.const_value is None and (source := table.producer()):
                table = source.inputs[0] if source.op_type in ("Cast", "DequantizeLinear") else None
            if table and table.const_value is not None:
                yield table.const_value.shape.numpy()[node.attributes.get_int("axis", 0)]
