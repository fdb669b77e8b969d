"""A model's inputs and outputs as users see them, and the checks on what users feed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from wgpu_ep.dtypes import Array, DType
from wgpu_ep.errors import InputError
from wgpu_ep.resident import DeviceArray
from wgpu_ep.tensor import describe


@dataclass(frozen=True)
class NodeArg:
    """An input or output, with the attributes that onnxruntime gives it."""

    name: str
    type: str
    shape: list[int | str | None]

    @staticmethod
    def of(value: ir.Value) -> "NodeArg":
        shape = [size if isinstance(size, int) else size.value for size in value.shape or ()]
        return NodeArg(value.name or "", _type_name(value.type), shape)


def is_tensor(value: ir.Value) -> bool:
    return not isinstance(value.type, ir.SequenceType | ir.OptionalType)


def _type_name(declared: Any) -> str:
    if isinstance(declared, ir.SequenceType | ir.OptionalType):
        container = "seq" if isinstance(declared, ir.SequenceType) else "optional"
        return f"{container}({_type_name(declared.elem_type)})"
    return f"tensor({onnx.TensorProto.DataType.Name(declared.dtype if declared else 0).lower()})"


class FeedChecker:
    def __init__(self, graph: ir.Graph) -> None:
        # An input that has an initializer may be fed, but need not be.
        self.required = [value for value in graph.inputs if value.const_value is None]
        self._inputs = {value.name or "": _Input(value) for value in graph.inputs}

    def check(self, feeds: Mapping[str, Any]) -> dict[ir.Value, Any]:
        """The feeds as arrays of the declared types, in the order of the graph's inputs."""
        if not isinstance(feeds, Mapping):
            raise InputError(f"inputs must be a dict of arrays by name, not {type(feeds).__name__}")
        inputs = self._inputs
        checked = {each.value: each.convert(feeds[n]) for n, each in inputs.items() if n in feeds}
        problems = [f"input {v.name!r} is missing" for v in self.required if v not in checked]
        if problems or len(checked) < len(feeds):
            problems += [f"input {name!r} is unknown" for name in feeds if name not in inputs]
            names = ", ".join(repr(value.name) for value in self.required) or "none"
            raise InputError(f"{'; '.join(problems)}. The model's inputs: {names}")
        return checked


class _Input:
    def __init__(self, value: ir.Value) -> None:
        self.value = value
        self._is_tensor = is_tensor(value)
        self._dtype = None if value.dtype is None else value.dtype.numpy()
        self._shape = None if value.shape is None else NodeArg.of(value).shape
        declared = enumerate(self._shape or ())
        self._fixed = [(axis, n) for axis, n in declared if isinstance(n, int) and n >= 0]

    def convert(self, given: Any) -> Any:
        if not self._is_tensor:
            return given  # only the CPU reads these, and onnxruntime checks them
        try:
            array = given if isinstance(given, DeviceArray) else np.asarray(given)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"input {self.value.name!r} is not an array: {error}") from None
        if self._dtype is not None and array.dtype != self._dtype:
            if isinstance(array, DeviceArray):
                raise self._wrong_type(array.dtype)
            array = self._cast(array, self._dtype, typed=hasattr(given, "dtype"))
        if self._shape is not None and (
            array.ndim != len(self._shape) or any(array.shape[at] != n for at, n in self._fixed)
        ):
            raise InputError(
                f"input {self.value.name!r} has shape {describe(array.shape)}, "
                f"but the model takes {describe(self._shape)}"
            )
        return array

    def _cast(self, array: Array, dtype: DType, typed: bool) -> Array:
        """Integers convert if every value survives. Python numbers have no type of their own."""
        integers = array.dtype.kind in ("iub" if typed else "iubf") and dtype.kind in "iub"
        floats = dtype.kind == "f" and (
            np.can_cast(array.dtype, dtype, "equiv") if typed else array.dtype.kind in "iuf"
        )
        text = dtype.kind == "O" and array.dtype.kind in "US"
        if not (integers or floats or text or (array.size == 0 and not typed)):
            raise self._wrong_type(array.dtype)
        with np.errstate(invalid="ignore"):
            converted = array.astype(dtype)
        if integers and (converted != array).any():
            raise InputError(f"input {self.value.name!r} has values that do not fit {dtype}")
        return converted

    def _wrong_type(self, given: DType) -> InputError:
        kind = {"U": "text", "S": "text", "O": "not all numbers"}.get(given.kind, given)
        return InputError(f"input {self.value.name!r} is {kind}, but the model takes {self._dtype}")
