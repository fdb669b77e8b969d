"""onnxruntime on the CPU and on its own WebGPU provider, each set up for its best case."""

import functools
import importlib
import importlib.util
import os
from collections import Counter
from pathlib import Path
from typing import Any

import onnxruntime

from wgpu_ep.errors import DeviceError
from wgpu_ep.gpu.adapters import Adapter, silenced_stderr
from wgpu_ep.options import CPU_PROVIDER

CPU, WEBGPU = "ORT CPU", "ORT WebGPU"

_PLUGIN = "onnxruntime_ep_webgpu"
_FATAL = 4  # onnxruntime's quietest log level; its errors still arrive as exceptions


def has_webgpu() -> bool:
    return importlib.util.find_spec(_PLUGIN) is not None


def open_cpu(path: Path) -> Any:
    """With onnxruntime's default of a thread for each core."""
    return onnxruntime.InferenceSession(path, _settings(), [CPU_PROVIDER])


def open_webgpu(path: Path, adapter: Adapter) -> Any:
    settings = _settings()
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with silenced_stderr():
        settings.add_provider_for_devices([_webgpu_device(adapter.is_software)], {})
        # Left on, onnxruntime answers a failure of the provider by moving to the CPU.
        return onnxruntime.InferenceSession(path, settings, enable_fallback=False)


def placement(session: Any) -> str:
    """Where a session from `open_webgpu` runs its nodes."""
    nodes = _placed_nodes(session)
    on_cpu = Counter(operator for provider, operator in nodes if provider == CPU_PROVIDER)
    if not on_cpu:
        return f"all {len(nodes)} nodes on the GPU"
    listed = ", ".join(f"{count} {operator}" for operator, count in on_cpu.most_common())
    return f"{on_cpu.total()} of {len(nodes)} nodes on the CPU ({listed})"


def attends_on_gpu(session: Any) -> bool:
    """If not, its best case keeps the key/value cache on the host."""
    nodes = _placed_nodes(session)
    return not any(provider == CPU_PROVIDER and "Attention" in op for provider, op in nodes)


def _placed_nodes(session: Any) -> list[tuple[str, str]]:
    parts = session.get_provider_graph_assignment_info()
    return [(part.ep_name, node.op_type) for part in parts for node in part.get_nodes()]


def _settings() -> Any:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = _FATAL
    # Its threads still spin during a call, but no longer into the next contender's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return settings


@functools.cache
def _webgpu_device(software: bool) -> Any:
    if software:
        os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    plugin = importlib.import_module(_PLUGIN)
    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    for device in onnxruntime.get_ep_devices():
        if device.ep_name == plugin.get_ep_name():
            return device
    raise DeviceError("onnxruntime's WebGPU provider finds no GPU")
