"""The `onnx.backend` interface, with CPU fallback off.

    import wgpu_ep.backend

    (y,) = wgpu_ep.backend.prepare(model).run([x])

Keyword arguments of `prepare`, `run_model` and `run_node` are provider options.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from wgpu_ep.errors import DeviceError, InputError, WgpuEpError
from wgpu_ep.graph.load import ModelSource, load_model
from wgpu_ep.options import PROVIDER
from wgpu_ep.plan.nodes import bind_nodes
from wgpu_ep.session import InferenceSession

# ONNX's test runner knows only CPU and CUDA, and its CPU means that the arrays are NumPy's.
_DEVICES = ("CPU", "GPU")


class PreparedModel(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the model's order or one array.

        The result can be indexed by position or by name.
        """
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [each.name for each in self.session.get_inputs()]
            if len(given) != len(names):
                raise InputError(f"{len(given)} inputs are given, but the model takes {names}")
            inputs = dict(zip(names, given, strict=True))
        outputs = base.namedtupledict("Outputs", [each.name for each in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device in _DEVICES

    @classmethod
    def is_compatible(cls, model: ModelSource, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether every operator and attribute is supported. Types are judged by the first run."""
        try:
            graph = load_model(model).model.graph
            nodes = bind_nodes(graph, graph.opset_imports)
        except WgpuEpError:
            return False
        return cls.supports_device(device) and not any(each.refusal for each in nodes)

    @classmethod
    def prepare(cls, model: ModelSource, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise DeviceError(f"the device is {device!r}; give one of {_DEVICES}")
        return PreparedModel(InferenceSession(model, providers=[(PROVIDER, kwargs)]))

    @classmethod
    def run_model(
        cls, model: ModelSource, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **kwargs)
        with prepared.session:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`opset_version` is the version of the node's domain, by default the newest."""
        version = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        given, results = (
            [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name]
            for names in (node.input, node.output)
        )
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], node.op_type, given, results),
            opset_imports=[onnx.helper.make_opsetid(node.domain, version)],
        )
        return cls.run_model(model, inputs, device, **kwargs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
