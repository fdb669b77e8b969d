"""The native ceiling: a seeded encoder in PyTorch, in float16 on CUDA."""

import importlib
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from wgpu_ep import models
from wgpu_ep.dtypes import Array
from wgpu_ep.errors import InputError
from wgpu_ep.graph.load import load_model

_INPUTS = ("input_ids", "token_type_ids")


def require_available(name: str) -> None:
    if models.SEEDED[name]["model_type"] != "bert":
        raise InputError("it runs the seeded encoders only")
    if importlib.util.find_spec("torch") is None or not _torch().cuda.is_available():
        raise InputError("it needs PyTorch with a CUDA device")


def _torch() -> Any:
    return importlib.import_module("torch")


class Encoder:
    """Takes its weights from the float16 form's file, and answers as a session on it would.

    With `graphs`, each input shape is captured once as a CUDA graph, and replayed.
    """

    def __init__(self, path: Path, graphs: bool, device: str = "cuda") -> None:
        self._torch, self._device, self._graphs = _torch(), device, graphs
        self._nodes = {node.name: node for node in load_model(path).model.graph}
        self._weights = {
            name: [
                self._torch.tensor(value.const_value.numpy(), device=device)
                for value in node.inputs
                if value is not None and value.const_value is not None
            ]
            for name, node in self._nodes.items()
        }
        self._captured: dict[tuple[int, ...], tuple[Any, Any, Any]] = {}

    def run(self, output_names: None, feeds: Mapping[str, Array]) -> list[Array]:
        torch = self._torch
        ids = torch.from_numpy(np.stack([feeds[name] for name in _INPUTS]))
        with torch.inference_mode():
            if not self._graphs:
                return [self._forward(ids.to(self._device)).cpu().numpy()]
            if ids.shape not in self._captured:
                self._captured[ids.shape] = self._capture(ids.to(self._device))
            graph, fixed_ids, output = self._captured[ids.shape]
            fixed_ids.copy_(ids)
            graph.replay()
            return [output.cpu().numpy()]

    def _capture(self, ids: Any) -> tuple[Any, Any, Any]:
        self._forward(ids)  # cuBLAS cannot start up during a capture
        graph = self._torch.cuda.CUDAGraph()
        with self._torch.cuda.graph(graph):
            output = self._forward(ids)
        return graph, ids, output

    def _forward(self, ids: Any) -> Any:
        functional, weights = self._torch.nn.functional, self._weights
        _, batch, length = ids.shape

        def linear(x: Any, name: str, bias: Any) -> Any:
            return self._torch.addmm(bias, x, weights[name][0])

        def normalize(x: Any, name: str) -> Any:
            epsilon = self._nodes[name].attributes.get_float("epsilon")
            return functional.layer_norm(x, x.shape[-1:], *weights[name][:2], epsilon)

        def add_to_residual(residual: Any, y: Any, name: str) -> Any:
            return normalize(residual + linear(y, name, weights[f"{name}.norm"][2]), f"{name}.norm")

        x = weights["embeddings.word"][0][ids[0]] + weights["embeddings.position"][0][:length]
        x = normalize(x + weights["embeddings.segment"][0][ids[1]], "embeddings").flatten(0, 1)
        for node in self._nodes.values():
            if node.op_type != "MultiHeadAttention":
                continue
            layer = str(node.name).removesuffix(".attention")
            qkv = linear(x, f"{layer}.attention.qkv", *weights[f"{layer}.attention.qkv.bias"])
            parts = qkv.view(batch, length, 3, node.attributes.get_int("num_heads"), -1)
            attended = functional.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4))
            y = attended.transpose(1, 2).reshape(x.shape)
            x = add_to_residual(x, y, f"{layer}.attention_output")
            y = linear(x, f"{layer}.expand", *weights[f"{layer}.expand.activation"])
            x = add_to_residual(x, functional.gelu(y), f"{layer}.contract")
        return x.view(batch, length, -1).float()
