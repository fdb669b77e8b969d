"""Values that stay on the GPU between runs, through onnxruntime's IO-binding conventions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from wgpu_ep.dtypes import Array, device_dtype, to_device_bytes
from wgpu_ep.errors import InputError
from wgpu_ep.gpu.device import Device
from wgpu_ep.gpu.memory import Memory
from wgpu_ep.resident import DeviceArray, Feed

if TYPE_CHECKING:
    from wgpu_ep.session import InferenceSession

GPU = "webgpu"


def _is_gpu(device_type: str) -> bool:
    if device_type not in ("cpu", GPU):
        raise InputError(f"device_type is {device_type!r}, but must be 'cpu' or {GPU!r}")
    return device_type == GPU


class OrtValue:
    """An immutable tensor, on the host or on the GPU."""

    def __init__(self, data: Feed, on_gpu: bool) -> None:
        self._data, self._on_gpu = data, on_gpu

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """A value for the GPU is uploaded once, by the first session that is fed it."""
        on_gpu = _is_gpu(device_type)
        return cls(np.array(numpy_obj, copy=on_gpu or None), on_gpu)

    def numpy(self) -> Array:
        if isinstance(self._data, DeviceArray):
            return _download(self._data)
        return self._data.copy() if self._on_gpu else self._data

    def shape(self) -> list[int]:
        return list(self._data.shape)

    def data_type(self) -> str:
        element = onnx.helper.np_dtype_to_tensor_dtype(self._data.dtype)
        return f"tensor({onnx.TensorProto.DataType.Name(element).lower()})"

    def device_name(self) -> str:
        return GPU if self._on_gpu else "cpu"

    def feed(self, device: Device | None) -> Feed:
        """What a session on `device` is given. Integers decide shapes, so the host needs them."""
        data = self._data
        wanted = (
            device if self._on_gpu and data.dtype.kind == "f" and data.dtype.itemsize < 8 else None
        )
        if isinstance(data, DeviceArray):
            return data if data.block.device is wanted else _download(data)
        if wanted is not None:
            self._data = _upload(data, wanted)
        return self._data


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._on_gpu: dict[str, bool] = {}
        self._outputs: list[OrtValue] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = OrtValue.ortvalue_from_numpy(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        if not isinstance(ortvalue, OrtValue):
            raise InputError(f"input {name!r} is a {type(ortvalue)}, not a wgpu_ep.OrtValue")
        self._inputs[name] = ortvalue

    def bind_output(self, name: str, device_type: str = "cpu", device_id: int = 0) -> None:
        self._session.select_outputs([name])
        self._on_gpu[name] = _is_gpu(device_type)

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._on_gpu, self._outputs = {}, None

    def get_outputs(self) -> list[OrtValue]:
        """The latest run's outputs, in the order that they were bound."""
        if self._outputs is None:
            raise InputError("the binding has no outputs until it has been run")
        return list(self._outputs)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [output.numpy() for output in self.get_outputs()]

    def synchronize_inputs(self) -> None:
        """The device has one queue, so everything happens in order already."""

    synchronize_outputs = synchronize_inputs

    def run(self) -> None:
        if not self._on_gpu:
            raise InputError("no output is bound")
        # While the binding holds a longer cache, a shorter one cannot be continued in place.
        self._outputs = None
        on_gpu = list(self._on_gpu.values())
        results = self._session.run_resident(self._inputs, list(self._on_gpu), on_gpu)
        self._outputs = [OrtValue(*pair) for pair in zip(results, on_gpu, strict=True)]


def _upload(array: Array, device: Device) -> DeviceArray:
    with device.using():
        block = Memory(device).block(array.dtype, array.shape)
        device.write(block.buffers, to_device_bytes(array))
    return block.show(array.dtype, array.shape)


def _download(array: DeviceArray) -> Array:
    block = array.block
    whole = np.empty(block.shape, device_dtype(array.dtype))
    with block.device.using():
        encoder = block.device.handle.create_command_encoder()
        Memory(block.device).download(encoder, [(block.buffers, 0, whole)])
    shown = whole[..., : array.shape[-2], :] if whole.size > math.prod(array.shape) else whole
    return np.asarray(shown.reshape(array.shape), array.dtype, order="C")
