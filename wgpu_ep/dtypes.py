"""How each ONNX element type is held on the device.

int8 and uint8 pack four to a word. Every other type takes one 32-bit word: float16 is widened,
bool is 0 or 1, and a 64-bit integer must fit in 32 bits or the run is refused.
"""

from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from wgpu_ep.errors import LimitError, UnsupportedError

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Kind: TypeAlias = Literal["f32", "i32", "u32", "bool"]

FLOAT32, FLOAT16, BOOL = np.dtype("float32"), np.dtype("float16"), np.dtype("bool")
INT8, INT32, INT64 = np.dtype("int8"), np.dtype("int32"), np.dtype("int64")
UINT8, UINT32 = np.dtype("uint8"), np.dtype("uint32")

_WORDS: dict[DType, Kind] = {
    FLOAT32: "f32",
    FLOAT16: "f32",
    BOOL: "u32",
    **{np.dtype(f"int{bits}"): "i32" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): "u32" for bits in (8, 16, 32, 64)},
}
FLOATS: tuple[DType, ...] = FLOAT32, FLOAT16
INTEGERS = tuple(dtype for dtype in _WORDS if dtype.kind in "iu")
NUMBERS = (*FLOATS, *INTEGERS)
_NUMPY_WORDS: dict[Kind, DType] = {"f32": FLOAT32, "i32": INT32, "u32": UINT32}


def is_supported(dtype: DType) -> bool:
    return dtype in _WORDS


def is_byte(dtype: DType) -> bool:
    return dtype in (INT8, UINT8)


def word_kind(dtype: DType) -> Kind:
    """The WGSL type that an element has once it is loaded."""
    if dtype not in _WORDS:
        raise UnsupportedError(f"the GPU has no {dtype} type")
    return _WORDS[dtype]


def word_dtype(kind: Kind) -> DType:
    return _NUMPY_WORDS[kind]


def device_dtype(dtype: DType) -> DType:
    return dtype if is_byte(dtype) else word_dtype(word_kind(dtype))


def to_device_bytes(array: Array) -> Array:
    """The array as the device holds it, padded to whole words."""
    stored = np.ascontiguousarray(array, device_dtype(array.dtype)).reshape(-1)
    if array.itemsize == 8 and (stored != array.reshape(-1)).any():
        value = array.flat[np.argmax(stored != array.reshape(-1))]
        raise LimitError(f"the {array.dtype} value {value} does not fit the GPU's 32-bit integers")
    data = stored.view(np.uint8)
    return np.pad(data, (0, -data.size % 4)) if data.size % 4 else data
