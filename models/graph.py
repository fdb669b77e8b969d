"""A small builder of ONNX graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from wgpu_ep.errors import UnsupportedError

Array = NDArray[Any]
Dimensions = Sequence[int | str]
# A value's name, an array to store in the file, or None for an optional input that is left out.
Operand = str | Array | None

# One ONNX file holds 2 GiB, of which a little goes to the nodes.
_MAX_WEIGHT_BYTES = 2000 << 20
_CONTRIB_DOMAIN = "com.microsoft"
_CONTRIB_OPERATORS = frozenset(
    {
        "Attention",
        "BiasGelu",
        "FastGelu",
        "GroupQueryAttention",
        "MatMulNBits",
        "MultiHeadAttention",
        "QAttention",
        "QEmbedLayerNormalization",
        "SkipLayerNormalization",
        "SkipSimplifiedLayerNormalization",
    }
)


class Graph:
    """Nodes in the order they are added. A node's first output takes the node's name."""

    def __init__(self, name: str) -> None:
        self.model = helper.make_model(
            helper.make_graph([], name, [], []),
            opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(_CONTRIB_DOMAIN, 1)],
            ir_version=8,
            producer_name="wgpu-ep",
        )
        self._graph = self.model.graph
        self._weight_bytes = 0

    def input(self, name: str, shape: Dimensions, element: int = onnx.TensorProto.INT64) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def output(self, value: str, name: str, shape: Dimensions) -> None:
        """Publish a float32 value under `name`. The old name is gone afterwards."""
        for node in self._graph.node:
            for names in (node.input, node.output):
                names[:] = [name if old == value else old for old in names]
        self._graph.output.append(
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        )

    def constant(self, name: str, values: Array) -> str:
        self._weight_bytes += values.nbytes
        if self._weight_bytes > _MAX_WEIGHT_BYTES:
            raise UnsupportedError(f"{self._graph.name} is too large for one ONNX file of 2 GiB")
        self._graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def node(self, operator: str, name: str, *operands: Operand, **attributes: Any) -> str:
        return self.node_with_outputs(operator, name, operands, (), **attributes)[0]

    def node_with_outputs(
        self,
        operator: str,
        name: str,
        operands: Sequence[Operand],
        further_outputs: Sequence[str | None],
        **attributes: Any,
    ) -> list[str]:
        """Add a node and name its outputs; None skips an optional one."""
        inputs = [
            self.constant(f"{name}.input{position}", operand)
            if isinstance(operand, np.ndarray)
            else operand or ""
            for position, operand in enumerate(operands)
        ]
        outputs = [name, *(f"{name}.{suffix}" if suffix else "" for suffix in further_outputs)]
        domain = _CONTRIB_DOMAIN if operator in _CONTRIB_OPERATORS else ""
        self._graph.node.append(
            helper.make_node(operator, inputs, outputs, name, domain=domain, **attributes)
        )
        return [output for output in outputs if output]

    def int32(self, value: str) -> str:
        """The contrib operators take ids, masks and lengths as int32 only."""
        return self.node("Cast", f"{value}.int32", value, to=onnx.TensorProto.INT32)
