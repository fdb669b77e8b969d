"""Decides whether a value is right, given that its nodes were fed onnxruntime's inputs."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from wgpu_ep.dtypes import FLOAT16, Array
from wgpu_ep.errors import InputError
from wgpu_ep.parity.distance import Distance, Limit, measure
from wgpu_ep.parity.flat_graph import Node
from wgpu_ep.parity.noise import probes
from wgpu_ep.parity.reference import Reference
from wgpu_ep.parity.report import NodeCheck
from wgpu_ep.parity.stepper import Sample

_FLOAT32_RTOL = 1e-5
_NORM_RTOL = 3e-6  # an epsilon of 1e-5 in place of 1e-12 moves a row of variance 1 by only 5e-6
_FLOAT_PRODUCTS = ("Conv", "FusedMatMul", "Gemm", "MatMul", "MatMulNBits")
_FLOAT16_RTOL = 2e-3  # onnxruntime rounds to float16 after each node, and the GPU does not
_TIE_WINDOW = 4 * 2.0**-23  # WGSL allows a division to be 2.5 ulp off
_GROUP_PROBES = 16


@dataclass(frozen=True)
class Tolerance:
    """What the user asked for. None stands for the default."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not 0 <= value < np.inf:
                raise InputError(f"{name} is {value}, but must be finite and not negative")

    def limit(
        self,
        distance: Distance,
        result: Array,
        operands: Sequence[Array],
        group: Sequence[Node] = (),
    ) -> Limit:
        if result.dtype.kind != "f":
            return Limit()
        half = any(array.dtype == FLOAT16 for array in (result, *operands))
        default = _FLOAT16_RTOL if half else _NORM_RTOL if _is_norm(group) else _FLOAT32_RTOL
        return Limit.of(distance, default if self.rtol is None else self.rtol, self.atol or 0.0)


class Judge:
    """Takes the samples of one run, in order."""

    def __init__(self, reference: Reference, tolerance: Tolerance, given: Iterable[str]) -> None:
        self._reference, self._tolerance = reference, tolerance
        self._replaced = set(given)

    def skip(self, sample: Sample) -> None:
        self._replaced.add(sample.name)

    def check(self, sample: Sample) -> NodeCheck:
        graph, values = self._reference.graph, self._reference.values
        group = graph.behind(sample.name, self._replaced)
        self._replaced.add(sample.name)
        node, expected = graph.producers[sample.name], values[sample.name]
        distance = measure(sample.actual, expected)
        distance = replace(distance, problem=sample.problem or distance.problem)
        operands = [values[name] for each in group for name in each.reads]
        limit = self._tolerance.limit(distance, expected, operands, group)
        agrees, ties, sensitive = limit.admits(distance), 0, False
        if not agrees and not distance.problem:
            if self._only_ties_differ(node, sample, fused=len(group) > 1):
                agrees, ties = True, distance.differing
            elif self._tolerance.rtol is None and _rounds(group, expected, operands):
                wider = (w for w in self._widening(limit, group, sample) if w.admits(distance))
                limit = next(wider, limit)
                agrees = sensitive = limit.admits(distance)
        return NodeCheck(
            node=node.proto.name,
            operator=node.proto.op_type,
            value=sample.name,
            position=node.position,
            group=tuple(each.position for each in group),
            passes=sample.passes,
            distance=distance,
            limit=limit,
            agrees=agrees,
            ties=ties,
            sensitive=sensitive,
        )

    def _widening(self, limit: Limit, group: Sequence[Node], sample: Sample) -> Iterator[Limit]:
        """Some nodes magnify rounding: attention over a fully masked row, or a fused quantizer."""
        noise = probes(self._reference, group, [sample.name])
        for (distance,) in itertools.islice(noise, _GROUP_PROBES):
            yield (limit := limit.widened(distance))

    def _only_ties_differ(self, node: Node, sample: Sample, fused: bool) -> bool:
        """Whether a quantizer is off by one, and only where its quotient lies at a half."""
        proto, values = node.proto, self._reference.values
        if proto.op_type not in ("DynamicQuantizeLinear", "QuantizeLinear"):
            return False
        dynamic = proto.op_type == "DynamicQuantizeLinear"
        scale = values.get(proto.output[1] if dynamic else proto.input[1])
        if sample.name != proto.output[0] or scale is None or scale.size != 1:
            return False
        steps = values[proto.input[0]].astype(np.float64) / scale.item()
        errors = np.abs(sample.actual.astype(np.int64) - values[sample.name])
        wrong = steps[errors > 0]
        # Inside a fused group, the quantizer's input is itself only as exact as a node must be.
        window = _FLOAT32_RTOL * np.abs(steps).max() if fused else _TIE_WINDOW * np.abs(wrong)
        return bool(errors.max() == 1 and (np.abs(wrong % 1 - 0.5) <= window).all())


def _rounds(group: Sequence[Node], result: Array, operands: Sequence[Array]) -> bool:
    """Whether floats are rounded on the way. An integer from one node must be exact."""
    has_floats = any(array.dtype.kind == "f" for array in operands)
    return result.dtype.kind == "f" or (len(group) > 1 and has_floats)


def _is_norm(group: Sequence[Node]) -> bool:
    """A normalization, with no long float sum of products before it to add errors of its own."""
    operators = [node.proto.op_type for node in group]
    last = operators[-1] if operators else ""
    return last.endswith("Normalization") and set(operators).isdisjoint(_FLOAT_PRODUCTS)
