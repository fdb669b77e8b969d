"""An ONNX execution provider over WebGPU, for int8 transformers."""

import importlib
import importlib.metadata
import os
from typing import Any

from wgpu_ep.errors import (
    DeviceError,
    FallbackWarning,
    InputError,
    LimitError,
    ModelError,
    UnsupportedError,
    WgpuEpError,
)
from wgpu_ep.feeds import NodeArg
from wgpu_ep.run import run_model
from wgpu_ep.session import InferenceSession, ModelMetadata
from wgpu_ep.settings import get_available_providers, get_device

__version__ = importlib.metadata.version("wgpu-ep")

# Otherwise importing onnxruntime starts a thread that uploads usage events. That thread can also
# hang a forked child at exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that a service never loads onnxruntime unless it needs to.
_LAZY = {
    "compare": "wgpu_ep.parity.compare",
    "IOBinding": "wgpu_ep.binding",
    "OrtValue": "wgpu_ep.binding",
    "ExecutionMode": "onnxruntime",
    "GraphOptimizationLevel": "onnxruntime",
    "RunOptions": "onnxruntime",
    "SessionOptions": "onnxruntime",
    "set_default_logger_severity": "onnxruntime",
}

__all__ = [
    "DeviceError",
    "FallbackWarning",
    "InferenceSession",
    "InputError",
    "LimitError",
    "ModelError",
    "ModelMetadata",
    "NodeArg",
    "UnsupportedError",
    "WgpuEpError",
    "get_available_providers",
    "get_device",
    "run_model",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'wgpu_ep' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
