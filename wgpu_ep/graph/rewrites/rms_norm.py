"""x / sqrt(mean(x ** 2) + epsilon), with a division, or a product with the reciprocal.

The scale and bias that follow are left alone: the plan makes them the epilogue of the norm.
"""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from wgpu_ep.graph.rewrites.fused import fuse
from wgpu_ep.graph.rewrites.matching import (
    attribute,
    either_order,
    integers,
    is_number,
    is_op,
    is_widening,
    made_by,
    nodes_of,
    number,
    operand,
    other_operand,
    sole_reader,
)


class Scaling(NamedTuple):
    x: ir.Value
    axes: list[int]
    epsilon: float
    nodes: list[ir.Node]
    last: ir.Node


def rewrite(graph: ir.Graph) -> None:
    for x, axes, epsilon, nodes, last in scalings(graph):
        fuse("FusedNorm", last, nodes, [x], axes=axes, epsilon=epsilon, centered=0)


def scalings(graph: ir.Graph) -> Iterator[Scaling]:
    """Each place where a value is divided by its root mean square."""
    for root in nodes_of(graph, "Sqrt"):
        if (division := _division(root)) is None:
            continue
        x, steps = division
        add = made_by(operand(root, 0), "Add")
        for variance, term in either_order(add):
            mean, epsilon = made_by(variance, "ReduceMean"), number(term)
            if add is None or mean is None or epsilon is None:
                continue
            if (axes := kept_axes(mean)) and (square := _square(operand(mean, 0), x)):
                yield Scaling(x, axes, epsilon, [*square, mean, add, root, *steps], steps[-1])


def kept_axes(mean: ir.Node) -> list[int] | None:
    """The axes of a ReduceMean that keeps its dimensions."""
    return integers(mean, "axes", 1) if attribute(mean, "keepdims", 1) == 1 else None


def _division(root: ir.Node) -> tuple[ir.Value, list[ir.Node]] | None:
    """What is divided by the root, and the nodes that do it."""
    step = sole_reader(root.outputs[0], "Div", "Reciprocal")
    if step is None or (dividend := operand(step, 0)) is None:
        return None
    if is_op(step, "Div"):
        if operand(step, 1) is not root.outputs[0]:
            return None
        if not is_number(dividend, 1):
            return dividend, [step]
    product = sole_reader(step.outputs[0], "Mul")
    x = other_operand(product, step.outputs[0])
    return None if product is None or x is None else (x, [step, product])


def _square(value: ir.Value | None, x: ir.Value) -> list[ir.Node]:
    """The nodes that make `value` the square of x."""
    node = made_by(value, "Pow", "Mul")
    if node is None:
        return []
    base, second = operand(node, 0), operand(node, 1)
    if not (is_number(second, 2) if is_op(node, "Pow") else second is base):
        return []
    if base is x:
        return [node]
    cast = made_by(base, "Cast")
    return [cast, node] if cast and is_widening(cast) and operand(cast, 0) is x else []
