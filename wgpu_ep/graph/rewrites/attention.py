"""MatMul, Softmax, MatMul as one node, with whatever is done to the scores in between.

The mask is not interpreted. It stays an operand of the same arithmetic, so any mask keeps its
meaning. In order, the pattern is:

1. Mul or Div of the query and of the transposed key, if any.
2. MatMul, or onnxruntime's FusedMatMul.
3. Any run of Add, Sub, Mul, Div, Max, Where, Tanh and Cast to float.
4. Softmax, then Casts and Where(IsNaN(p), 0, p), if any.
5. MatMul with the values.

Scores or probabilities that are needed elsewhere keep the pattern as it is.
"""

from typing import NamedTuple

import onnx_ir as ir

from wgpu_ep.graph.rewrites.fused import fuse
from wgpu_ep.graph.rewrites.matching import (
    attribute,
    is_enclosed,
    is_number,
    is_op,
    is_widening,
    made_by,
    nodes_of,
    operand,
    opset_of,
    readers,
    sole_reader,
)
from wgpu_ep.registry import MICROSOFT

# The inputs at which the scores may enter each operator.
_SCORE_INPUTS = {
    **dict.fromkeys(("Add", "Mul", "Max"), (0, 1)),
    **dict.fromkeys(("Sub", "Div", "Tanh", "Cast"), (0,)),
    "Where": (1, 2),
}
_MOST_STEPS = 8


class _Step(NamedTuple):
    node: ir.Node
    position: int  # of the scores among its inputs


def rewrite(graph: ir.Graph) -> None:
    for softmax in nodes_of(graph, "Softmax"):
        tail, scores = _weighing(softmax), _scoring(operand(softmax, 0), _MOST_STEPS)
        if not tail or scores is None:
            continue
        product, steps = scores
        operands: list[ir.Value | None] = []
        scalings: list[ir.Node | None] = []
        for value in product.inputs:
            scaling = made_by(value, "Mul", "Div")
            if scaling and len(scaling.inputs) == 2 and is_enclosed([scaling], product):
                operands += scaling.inputs
                scalings.append(scaling)
            else:
                operands += [value, None]
                scalings.append(None)
        if len(operands) != 4:
            continue
        arithmetic = [step for step in steps if not is_op(step.node, "Cast")]
        terms = [
            value
            for node, position in arithmetic
            for value in (*node.inputs[:position], *node.inputs[position + 1 :])
        ]
        if None in terms:
            continue
        fuse(
            "FusedAttention",
            tail[-1],
            [*filter(None, scalings), product, *(step.node for step in steps), softmax, *tail],
            [*operands, operand(tail[-1], 1), *terms],
            scalings=[node.op_type if node else "" for node in scalings],
            # An attribute cannot be an empty list, so the steps are words of one string.
            steps=" ".join(f"{node.op_type}:{position}" for node, position in arithmetic),
            alpha=float(attribute(product, "alpha", 1.0)),
            key_is_transposed=int(not attribute(product, "transB")),
            axis=attribute(softmax, "axis", -1 if opset_of(graph) >= 13 else 1),
            zeroes_nan=int(any(is_op(node, "IsNaN") for node in tail)),
        )


def _scoring(value: ir.Value | None, allowance: int) -> tuple[ir.Node, list[_Step]] | None:
    """The MatMul that a value comes from, and the steps since."""
    if value is None or len(readers(value)) != 1:
        return None
    if (product := value.producer()) and _is_product(product):
        return product, []
    node = made_by(value, *_SCORE_INPUTS)
    if node is None or allowance == 0 or (is_op(node, "Cast") and not is_widening(node)):
        return None
    if len(node.inputs) != _SCORE_INPUTS[node.op_type][-1] + 1 + is_op(node, "Sub", "Div"):
        return None
    for position in _SCORE_INPUTS[node.op_type]:
        earlier = operand(node, position)
        if node.inputs.count(earlier) == 1 and (found := _scoring(earlier, allowance - 1)):
            return found[0], [*found[1], _Step(node, position)]
    return None


def _is_product(node: ir.Node) -> bool:
    if is_op(node, "FusedMatMul", domain=MICROSOFT):
        return not any(attribute(node, name) for name in ("transA", "transBatchA", "transBatchB"))
    return is_op(node, "MatMul")


def _weighing(softmax: ir.Node) -> list[ir.Node]:
    """The nodes after a Softmax, up to the MatMul that weighs the values."""
    nodes: list[ir.Node] = []
    value = softmax.outputs[0]
    while step := _nan_guard(value) or _float_cast(value):
        nodes += step
        value = step[-1].outputs[0]
    product = sole_reader(value, "MatMul")
    if product is None or operand(product, 1) in (value, None):
        return []
    return [*nodes, product]


def _float_cast(value: ir.Value) -> list[ir.Node]:
    cast = sole_reader(value, "Cast")
    floats = ir.DataType.FLOAT, ir.DataType.FLOAT16
    return [cast] if cast and attribute(cast, "to") in floats else []


def _nan_guard(value: ir.Value) -> list[ir.Node]:
    for where in readers(value):
        test = made_by(operand(where, 0), "IsNaN") if is_op(where, "Where") else None
        if test and operand(test, 0) is operand(where, 2) is value:
            return [test, where] if is_number(operand(where, 1), 0) else []
    return []
