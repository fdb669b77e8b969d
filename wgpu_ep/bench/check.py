"""Holds a contender's outputs against onnxruntime's CPU provider, before it is timed.

This keeps a broken run out of a table. It takes `compare` to find a subtle fault.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from wgpu_ep.dtypes import FLOAT16, UINT8, Array
from wgpu_ep.errors import ModelError
from wgpu_ep.graph.load import load_model
from wgpu_ep.parity import corrections
from wgpu_ep.parity.distance import measure

# Relative L2. One flipped rounding in a quantizer moves a correct int8 BERT by up to 0.15.
_QUANTIZED_BOUND, _HALF_BOUND, _SINGLE_BOUND = 0.3, 0.05, 1e-3
_QUANTIZERS = ("DynamicQuantize", "QuantizeLinear")


@dataclass(frozen=True)
class Check:
    passed: bool
    distance: float | None  # relative L2 of the worst output; None for a NaN or a wrong shape
    inexact: bool  # further out than ours may be


class Reference:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.model = load_model(path).model
        self._session: Any = None
        self._weights = {
            name: value.const_value.numpy()
            for name, value in self.model.graph.initializers.items()
            if value.const_value is not None
        }
        nodes = ir.traversal.RecursiveGraphIterator(self.model.graph)
        if any(map(_rounds_activations, nodes)):
            self.bound = _QUANTIZED_BOUND
        elif any(weight.dtype == FLOAT16 for weight in self._weights.values()):
            self.bound = _HALF_BOUND
        else:
            self.bound = _SINGLE_BOUND

    def run(self, feeds: dict[str, Array]) -> list[Array]:
        return self.attempt(lambda session: list(session.run(None, feeds)))

    def attempt(self, work: Callable[[Any], list[Array]]) -> list[Array]:
        """`work` on the reference's session."""
        try:
            self._session = self._session or corrections.open_reference(self._corrected())
            return work(self._session)
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise ModelError(f"onnxruntime cannot check {self._path}: {error}") from error

    def check(self, actual: Sequence[Array], expected: Sequence[Array], ours: bool) -> Check:
        """A peer that is merely inexact is still timed: leaving it out would flatter us."""
        bound = self.bound if ours else max(self.bound, _HALF_BOUND)
        worst = max(measure(*pair).relative_l2 for pair in zip(actual, expected, strict=True))
        return Check(worst <= bound, worst if np.isfinite(worst) else None, worst > self.bound)

    def _corrected(self) -> onnx.ModelProto:
        proto: onnx.ModelProto = ir.to_proto(self.model)
        if corrections.reference_saturates():
            operands = defaultdict(lambda: np.zeros(0, UINT8), self._weights)
            nodes = [
                corrections.with_unsigned_weight(node)
                if corrections.can_saturate(node, operands)
                else [node]
                for node in proto.graph.node
            ]
            proto.graph.ClearField("node")
            proto.graph.node.extend(node for group in nodes for node in group)
        return proto


def _rounds_activations(node: ir.Node) -> bool:
    return node.op_type.startswith(_QUANTIZERS) or node.attributes.get_int("accuracy_level") == 4
