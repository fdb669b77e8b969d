"""What an operator's lowering works with: it makes tensors and emits passes, and never runs one."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wgpu_ep.dtypes import INT64, UINT32, Array, DType, is_byte, word_kind
from wgpu_ep.errors import InputError, LimitError, UnsupportedError
from wgpu_ep.expression import Checked, Expr, Parameter
from wgpu_ep.passes import Map, Pass
from wgpu_ep.target import Target
from wgpu_ep.tensor import Constant, Counters, HostValue, Shape, Storage, Tensor, describe
from wgpu_ep.tracing import Tape, is_traced, peek, same

MOST_ELEMENTS = 2**31 - 1  # shaders index with 32 bits
_MOST_HOST_ELEMENTS = 1 << 16  # beyond this the GPU is faster
_MOST_MADE_ON_HOST = 1 << 27  # 1 GiB of int64, out of a few numbers in a model
_MOST_SIZES = 64  # NumPy's highest rank


@dataclass(frozen=True)
class Source:
    """The node that a pass or an error belongs to."""

    name: str
    op_type: str
    outputs: tuple[str, ...]  # "" where the node leaves an optional output out
    opset: int

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op_type})"


@dataclass(frozen=True, eq=False)
class Emitted:
    step: Pass
    sources: tuple[Source, ...]  # several after fusion
    stage: str


def require(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_type(name: str, tensor: Tensor, *dtypes: DType) -> None:
    if tensor.dtype not in dtypes:
        word_kind(tensor.dtype)
    allowed = " or ".join(map(str, dtypes))
    require(tensor.dtype in dtypes, f"{name} is {tensor.dtype}, but must be {allowed}")


def require_support(tensor: Tensor, *dtypes: DType) -> None:
    """For a type that ONNX may allow, so that the node can still run on the CPU."""
    if tensor.dtype not in dtypes:
        word_kind(tensor.dtype)
        raise UnsupportedError(f"it is not implemented for {tensor.dtype}")


def require_shape(name: str, tensor: Tensor, *shapes: Shape) -> None:
    if not any(len(shape) == tensor.rank and shape == tensor.shape for shape in shapes):
        allowed = " or ".join(map(describe, shapes))
        raise InputError(f"{name} has shape {describe(tensor.shape)}, but must be {allowed}")


def require_rank(name: str, tensor: Tensor, *ranks: int) -> None:
    allowed = " or ".join(map(str, ranks))
    require(tensor.rank in ranks, f"{name} has shape {describe(tensor.shape)}, not rank {allowed}")


def resolve_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is outside a tensor of rank {rank}")
    return int(axis) % rank


def resolve_axes(axes: Sequence[int], rank: int) -> list[int]:
    resolved = [resolve_axis(axis, rank) for axis in axes]
    require(len(set(resolved)) == len(resolved), f"axes {describe(axes)} has a repeat")
    return resolved


def count_elements(shape: Sequence[int]) -> int:
    for size in shape:
        require(peek(size) >= 0, f"shape {describe(shape)} is negative")
    size = math.prod(shape)
    if size > MOST_ELEMENTS:
        raise LimitError(f"shape {describe(shape)} is past the limit of {MOST_ELEMENTS} elements")
    return size


def _require_host_room(shape: Sequence[int], *arguments: Any) -> None:
    """Refuse an array that is both huge and far larger than the arrays that it is made from."""
    size = count_elements(shape)
    given = sum(each.storage.size for each in arguments if isinstance(each, Tensor))
    if size > _MOST_MADE_ON_HOST and size > 8 * given:
        raise LimitError(
            f"shape {describe(shape)} is past the limit of {_MOST_MADE_ON_HOST} elements "
            "for a tensor that is computed on the host"
        )


def strided(array: Array, shape: Shape, strides: Shape, offset: int) -> Array:
    """What a tensor with this layout sees of its storage."""
    flat = np.ascontiguousarray(array).reshape(-1)
    steps = [stride * flat.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(flat[offset:], shape, steps)


def _pack(*items: Any) -> tuple[Any, ...]:
    return items


def _evaluate(function: Callable[..., Any], *arguments: Any) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(function(*arguments))


def _from_sizes(dtype: DType, shape: Shape, *sizes: int) -> Array:
    return np.array(sizes, dtype).reshape(shape)


def _item(array: Array, position: int) -> int:
    return int(array.flat[position])


def _extent(array: Array, axis: int) -> int:
    return int(array.shape[axis])


class Lowering:
    """One walk over a graph. `constants` outlives it, so that weights are packed only once."""

    source: Source  # the node being lowered

    def __init__(self, tape: Tape, target: Target, constants: dict[Hashable, Tensor]) -> None:
        self.tape, self.target = tape, target
        self.emitted: list[Emitted] = []
        self.fault_word = Counters(UINT32, 1)
        self.faults: list[str] = []  # the word holds a position in this list, counted from 1
        self._constants = constants

    def wants(self, output: int) -> bool:
        return output < len(self.source.outputs) and bool(self.source.outputs[output])

    def name_of(self, tensor: Tensor) -> str:
        """What a message calls an input of the node, looking back through casts and reshapes."""
        raise NotImplementedError

    # On the device

    def new(self, dtype: DType, shape: Sequence[int]) -> Tensor:
        word_kind(dtype)
        return Tensor.over(Storage(dtype, count_elements(shape)), shape)

    def emit(self, step: Pass, stage: str = "other") -> None:
        self.emitted.append(Emitted(step, (self.source,), stage))

    def map(self, dtype: DType, shape: Sequence[int], value: Expr, stage: str = "other") -> Tensor:
        """A tensor whose element at INDEX is `value`, which must lie in the range of `dtype`."""
        out = self.new(dtype, shape)
        self.emit(Map.into(out, value.to(word_kind(dtype))), stage)
        return out

    def dense(self, tensor: Tensor) -> Tensor:
        if tensor.is_dense:
            return tensor
        if self.prefers_host(tensor.dtype, tensor.shape, tensor):
            return self.host(np.ascontiguousarray, tensor, shape=tensor.shape)
        return self.map(tensor.dtype, tensor.shape, tensor.at())

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return tensor.reshaped(shape) or Tensor.over(self.dense(tensor).storage, shape)

    def checked(self, value: Expr, valid: Expr, message: str) -> Expr:
        """`value`; if `valid` is false for any element, the run ends in an error."""
        self.faults.append(f"{self.source}: {message}")
        code = Parameter("u32", value=len(self.faults))
        return Checked(value.kind, operands=(value, valid, code), storage=self.fault_word)

    # On the host

    def constant(self, value: Any, dtype: DType, key: Hashable = None) -> Tensor:
        """A known array. Give a large one a `key` that identifies it."""
        array = np.asarray(value, dtype)
        return self._remember(key or (dtype, array.shape, array.tobytes()), lambda: array)

    def value(self, tensor: Tensor) -> Array | None:
        """The contents of a constant, for choices that depend on them."""
        if not isinstance(tensor.storage, Constant) or not tensor.is_constant:
            return None
        return strided(tensor.storage.array, tensor.shape, tensor.strides, tensor.offset)

    def prefers_host(self, dtype: DType, shape: Sequence[int], *inputs: Tensor) -> bool:
        """Whether a result is folded, or is shape arithmetic, or is small integer work."""
        if not all(tensor.is_on_host for tensor in inputs):
            return False
        if all(tensor.is_constant for tensor in inputs):
            return True
        dtypes = [dtype, *(tensor.dtype for tensor in inputs)]
        integral = all(each.kind in "iub" and not is_byte(each) for each in dtypes)
        if not integral and any(self._holds_data(tensor.storage) for tensor in inputs):
            return False
        return INT64 in dtypes or math.prod(shape) <= _MOST_HOST_ELEMENTS

    def _holds_data(self, storage: Storage) -> bool:
        if isinstance(storage, HostValue):
            return storage.slot in self.tape.volatile and not same(storage.size, 1)
        return storage.dtype != INT64 and storage.size > 1

    def host(
        self, function: Callable[..., Any], *arguments: Any, shape: Sequence[int] | None = None
    ) -> Tensor:
        """`function(*arguments)` in NumPy: once if all are constant, else as often as they change.

        Tensors arrive as arrays and sizes as ints, inside tuples too. Give `shape` when it is
        known, which keeps the result's sizes tied to those that it came from.
        """
        if getattr(function, "__closure__", None):
            raise TypeError("a host function must take all its data as arguments")
        if shape is not None:
            _require_host_room(shape, *arguments)
        # A lambda is a new object in each walk, but its code is not.
        key = self._constant_key((getattr(function, "__code__", function), *arguments))
        if key is not None:
            tensor = self._remember(key, lambda: _evaluate(function, *self._now(arguments)))
            return tensor if shape is None else Tensor.over(tensor.storage, shape)
        slot = self.tape.apply(_evaluate, self.tape.literal(function), *map(self.slot, arguments))
        array = self.tape.values[slot]
        if shape is None:
            axes = map(self.tape.literal, range(array.ndim))
            shape = [self.tape.integer(_extent, slot, axis) for axis in axes]
        return Tensor.over(HostValue(array.dtype, math.prod(shape), slot), shape)

    def rearrange(
        self, function: Callable[..., Any], *arguments: Any, dtype: DType, shape: Sequence[int]
    ) -> Tensor:
        """`host`, for a function that also works on arrays of traced sizes and keeps them so."""
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if dtype.kind not in "ib" or not self.are_sizes(shape, *tensors):
            return self.host(function, *arguments, shape=shape)
        given = [self._sizes(each) if isinstance(each, Tensor) else each for each in arguments]
        return self.from_sizes(np.asarray(function(*given), object).reshape(-1), dtype, shape)

    def are_sizes(self, shape: Sequence[int], *tensors: Tensor) -> bool:
        """Whether a result of this shape is a short list, made of constants and traced sizes."""
        if any(map(is_traced, shape)) or math.prod(shape) > _MOST_SIZES:
            return False
        varying = [tensor for tensor in tensors if not tensor.is_constant]
        return bool(varying) and all(self._sizes(tensor) is not None for tensor in varying)

    def from_sizes(self, sizes: Iterable[int], dtype: DType, shape: Sequence[int]) -> Tensor:
        sizes, shape = list(sizes), tuple(map(int, shape))
        if not any(map(is_traced, sizes)):
            return self.constant(np.reshape(sizes, shape), dtype)
        slot = self.tape.apply(_from_sizes, *map(self.slot, (dtype, shape, *sizes)))
        return Tensor.over(HostValue(dtype, len(sizes), slot, np.array(sizes, object)), shape)

    def integers(self, tensor: Tensor) -> list[int]:
        """The elements of a tensor that decides a shape."""
        require(tensor.dtype.kind in "iub", f"sizes and axes must be integers, not {tensor.dtype}")
        require(tensor.size <= _MOST_HOST_ELEMENTS, f"{tensor.size} sizes or axes are too many")
        sizes = self._sizes(tensor)
        if sizes is not None:
            return [size if is_traced(size) else int(size) for size in sizes.reshape(-1)]
        slot, positions = self.slot(tensor), map(self.tape.literal, range(tensor.size))
        return [self.tape.integer(_item, slot, position) for position in positions]

    def integer(self, tensor: Tensor) -> int:
        require(tensor.size == 1, f"shape {describe(tensor.shape)} is given for a single number")
        return self.integers(tensor)[0]

    def check(self, function: Callable[..., None], *arguments: Any) -> None:
        """Run a function that raises on bad values, before each run that could have new ones."""
        self.tape.require(function, *map(self.slot, arguments))

    def slot(self, argument: Any) -> int:
        """Where the tape holds a tensor, a size, a tuple of those or any fixed value."""
        if isinstance(argument, tuple | list):
            return self.tape.apply(_pack, *map(self.slot, argument))
        if not isinstance(argument, Tensor):
            return self.tape.slot_of(argument)
        storage = argument.storage
        if isinstance(storage, Constant):
            base = self.tape.literal(storage.array, storage)
        elif isinstance(storage, HostValue):
            base = storage.slot
        else:
            raise UnsupportedError("it needs on the host a value that is computed on the GPU")
        if argument.is_whole:
            return self.tape.apply(np.ndarray.reshape, base, self.slot(argument.shape))
        _require_host_room(argument.shape, argument)
        layout = argument.shape, argument.strides, argument.offset
        return self.tape.apply(strided, base, *map(self.slot, layout))

    def _sizes(self, tensor: Tensor) -> Array | None:
        """The elements of a constant or of a list of sizes, known without reading the tape."""
        sizes: Array | None = getattr(tensor.storage, "sizes", None)
        if sizes is None or not tensor.has_fixed_layout:
            return self.value(tensor)
        positions = strided(np.arange(sizes.size), tensor.shape, tensor.strides, tensor.offset)
        return sizes[positions.copy(), ...]

    def _constant_key(self, argument: Any) -> Any:
        if isinstance(argument, tuple | list):
            keys = tuple(map(self._constant_key, argument))
            return None if None in keys else keys
        if isinstance(argument, Tensor):
            layout = argument.shape, argument.strides, argument.offset
            return (argument.storage, layout) if argument.is_constant else None
        return None if is_traced(argument) else (type(argument), argument)

    def _now(self, argument: Any) -> Any:
        if isinstance(argument, tuple | list):
            return tuple(map(self._now, argument))
        return self.value(argument) if isinstance(argument, Tensor) else argument

    def _remember(self, key: Hashable, make: Callable[[], Array]) -> Tensor:
        if key not in self._constants:
            array = np.asarray(make(), order="C")
            storage = Constant(array.dtype, array.size, array)
            self._constants[key] = Tensor.over(storage, array.shape)
        return self._constants[key]
