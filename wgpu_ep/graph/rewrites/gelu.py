"""0.5 * x * (1 + f), in any order, where f is one of

1. erf(x / sqrt(2))
2. tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))

A constant must be right to the last place of its type.
"""

import math

import onnx_ir as ir

from wgpu_ep.graph.rewrites.fused import fuse
from wgpu_ep.graph.rewrites.matching import (
    either_order,
    is_number,
    is_op,
    made_by,
    nodes_of,
    operand,
    other_operand,
    sole_reader,
)

_Match = tuple[ir.Value, list[ir.Node]]  # x, and the nodes found


def rewrite(graph: ir.Graph) -> None:
    for curve in nodes_of(graph, "Erf", "Tanh"):
        exact = is_op(curve, "Erf")
        argument = (_erf_argument if exact else _tanh_argument)(operand(curve, 0))
        add = sole_reader(curve.outputs[0], "Add")
        if not argument or not add or not is_number(other_operand(add, curve.outputs[0]), 1):
            continue
        x, nodes = argument
        if products := _times_half_of(x, add.outputs[0]):
            fuse("FusedGelu", products[-1], [*nodes, curve, add, *products], [x], exact=int(exact))


def _multiple(value: ir.Value | None, factor: float) -> _Match | None:
    """What `value` is `factor` times."""
    if node := made_by(value, "Div"):
        x = operand(node, 0)
        return (x, [node]) if x and is_number(operand(node, 1), 1 / factor) else None
    node = made_by(value, "Mul")
    return next(
        ((x, [node]) for x, by in either_order(node) if node and is_number(by, factor)), None
    )


def _erf_argument(value: ir.Value | None) -> _Match | None:
    return _multiple(value, math.sqrt(0.5))


def _tanh_argument(value: ir.Value | None) -> _Match | None:
    outer = _multiple(value, math.sqrt(2 / math.pi))
    if outer is None or (add := made_by(outer[0], "Add")) is None:
        return None
    for x, term in either_order(add):
        if (inner := _multiple(term, 0.044715)) and (cube := _cube(inner[0], x)):
            return x, [*cube, *inner[1], add, *outer[1]]
    return None


def _cube(value: ir.Value, x: ir.Value) -> list[ir.Node]:
    if power := made_by(value, "Pow"):
        return [power] if operand(power, 0) is x and is_number(operand(power, 1), 3) else []
    product = made_by(value, "Mul")
    square = made_by(other_operand(product, x), "Mul")
    return [square, product] if product and square and other_operand(square, x) is x else []


def _times_half_of(x: ir.Value, gate: ir.Value) -> list[ir.Node]:
    """The two nodes that make 0.5 * x * gate."""
    first = sole_reader(gate, "Mul")
    if first is None or (factor := other_operand(first, gate)) is None:
        return []
    if (half := _multiple(factor, 0.5)) and half[0] is x:
        return [*half[1], first]
    if (second := sole_reader(first.outputs[0], "Mul")) is None:
        return []
    rest = other_operand(second, first.outputs[0])
    complete = (factor is x and is_number(rest, 0.5)) or (rest is x and is_number(factor, 0.5))
    return [first, second] if complete else []
