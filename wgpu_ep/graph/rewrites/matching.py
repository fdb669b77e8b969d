"""Questions that rewrites ask of a graph. None of them needs a shape."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from wgpu_ep.dtypes import FLOAT16, FLOAT32, Array

_READS_SHAPE = ("Shape", "Size")


def is_op(node: ir.Node, *op_types: str, domain: str = "") -> bool:
    return node.op_type in op_types and node.domain == domain


def nodes_of(graph: ir.Graph, *op_types: str) -> list[ir.Node]:
    return [node for node in graph if is_op(node, *op_types)]


def opset_of(graph: ir.Graph) -> int:
    return graph.opset_imports.get("", 1)


def operand(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes a value, if it is one of these standard operators."""
    node = None if value is None else value.producer()
    return node if node is not None and is_op(node, *op_types) else None


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that need the elements of a value, and not just its shape."""
    return [node for node in value.consumers() if not is_op(node, *_READS_SHAPE)]


def sole_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The one node that reads a value, if it is one of these and in the same graph."""
    nodes = readers(value)
    if len(nodes) != 1 or value.is_graph_output() or nodes[0].graph is not value.graph:
        return None
    return nodes[0] if is_op(nodes[0], *op_types) else None


def either_order(node: ir.Node | None) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The two inputs of a commutative node, each way round."""
    if node is not None and len(node.inputs) == 2:
        first, second = node.inputs
        if first is not None and second is not None:
            yield from ((first, second), (second, first))


def other_operand(node: ir.Node | None, known: ir.Value) -> ir.Value | None:
    return next((second for first, second in either_order(node) if first is known), None)


def constant(value: ir.Value | None) -> Array | None:
    """The contents of a value that no feed can change."""
    while alias := made_by(value, "Identity"):
        value = operand(alias, 0)
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def number(value: ir.Value | None) -> float | None:
    """The value of a float constant with one element, which broadcasts to no new axis but one."""
    array = constant(value)
    if array is None or array.shape not in ((), (1,)) or array.dtype not in (FLOAT32, FLOAT16):
        return None
    return float(array.item())


def is_number(value: ir.Value | None, expected: float) -> bool:
    """Whether a constant is `expected`, give or take one step of its own type."""
    array, actual = constant(value), number(value)
    if array is None or actual is None:
        return False
    slack = 0.0 if float(expected).is_integer() else np.spacing(array.dtype.type(abs(expected)))
    return bool(abs(actual - expected) <= slack)


def integers(node: ir.Node, name: str, position: int) -> list[int] | None:
    """A list that is an attribute in older opsets and a constant input in newer ones."""
    if name in node.attributes:
        return list(attribute(node, name))
    array = constant(operand(node, position))
    return None if array is None or array.dtype.kind != "i" else array.reshape(-1).tolist()


def is_widening(node: ir.Node) -> bool:
    return is_op(node, "Cast") and attribute(node, "to") == ir.DataType.FLOAT


def is_enclosed(nodes: Iterable[ir.Node], last: ir.Node) -> bool:
    """Whether the nodes lie in one graph, and only the result of `last` is read from outside."""
    inside = {*nodes, last}
    return all(
        node.graph is last.graph
        and not value.is_graph_output()
        and inside.issuperset(readers(value))
        for node in inside - {last}
        for value in node.outputs
    )
