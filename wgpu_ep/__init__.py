"""An ONNX execution provider over WebGPU, for int8 transformers."""

from wgpu_ep.errors import (
    DeviceError,
    InputError,
    LimitError,
    ModelError,
    UnsupportedError,
    WgpuEpError,
)
from wgpu_ep.run import run_model
from wgpu_ep.session import InferenceSession

__all__ = [
    "DeviceError",
    "InferenceSession",
    "InputError",
    "LimitError",
    "ModelError",
    "UnsupportedError",
    "WgpuEpError",
    "run_model",
]
