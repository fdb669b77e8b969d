"""The query, key and value projections as one wider product, followed by a Split.

Products are merged when they read the same input, have constant weights and are next reshaped into
heads. Each column keeps its own weights, scale, zero point and bias, so no result changes. A
projection is one of these, with or without an Add of a bias:

1. MatMul, Gemm, or onnxruntime's MatMulNBits, DynamicQuantizeMatMul or MatMulIntegerToFloat.
2. MatMulInteger, Cast, then Mul by the product of the two scales.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from wgpu_ep.dtypes import Array
from wgpu_ep.graph.rewrites.fused import replace
from wgpu_ep.graph.rewrites.matching import (
    attribute,
    constant,
    either_order,
    is_op,
    is_widening,
    made_by,
    operand,
    opset_of,
    other_operand,
    sole_reader,
)
from wgpu_ep.registry import MICROSOFT

# For each product, its inputs that hold something for every column. Input 1 is the weight.
_PER_COLUMN = {
    ("", "MatMul"): (),
    ("", "Gemm"): (2,),
    ("", "MatMulInteger"): (3,),
    (MICROSOFT, "DynamicQuantizeMatMul"): (2, 3, 4),
    (MICROSOFT, "MatMulIntegerToFloat"): (3, 5, 6),
    (MICROSOFT, "MatMulNBits"): (2, 3, 5),
}


@dataclass
class _Projection:
    product: ir.Node
    last: ir.Node
    columns: int
    column_axis: int  # of the weight
    # By input of the product, or "scale" or "bias". The first axis of each array is the column.
    parts: dict[int | str, tuple[ir.Value, Array]] = field(default_factory=dict)
    input_scale: ir.Value | None = None

    def kind(self) -> Hashable:
        """Equal for projections that can be merged."""
        node = self.product
        shared = [(at, value) for at, value in enumerate(node.inputs) if at not in self.parts]
        settings = [(name, repr(each.value)) for name, each in node.attributes.items()]
        layouts = [(at, array.dtype, array.shape[1:]) for at, (_, array) in self.parts.items()]
        return (
            node.op_identifier(),
            self.input_scale,
            frozenset(
                each for each in (*shared, *settings, *layouts) if each[0] not in ("N", "bias")
            ),
        )


def rewrite(graph: ir.Graph) -> None:
    groups: dict[Hashable, list[_Projection]] = {}
    for node in graph:
        if (node.domain, node.op_type) in _PER_COLUMN and (projection := _projection(node)):
            groups.setdefault(projection.kind(), []).append(projection)
    for group in groups.values():
        if len(group) > 1:
            _merge(graph, group)


def _projection(node: ir.Node) -> _Projection | None:
    weight = constant(operand(node, 1))
    packed = node.op_type == "MatMulNBits"
    if weight is None or weight.ndim != 2 + packed or weight.size == 0 or len(node.outputs) != 1:
        return None
    axis = 0 if packed or attribute(node, "transB", 0) else 1
    found = _Projection(node, node, weight.shape[axis], axis)
    if packed and attribute(node, "N") != found.columns:
        return None
    for position, value in enumerate(node.inputs[1:], 1):
        if value is None:
            continue
        if position == 1:
            found.parts[1] = value, np.moveaxis(weight, axis, 0)
        elif position in _PER_COLUMN[node.domain, node.op_type]:
            if not _take(found, position, value, blocked=packed and position != 5):
                return None
        elif not _is_quantization_of(operand(node, 0), value):
            return None
    if is_op(node, "MatMulInteger") and not _take_scale(found):
        return None
    add = sole_reader(found.last.outputs[0], "Add")
    if (
        add
        and not add.attributes
        and _take(found, "bias", other_operand(add, found.last.outputs[0]))
    ):
        found.last = add
    return found if sole_reader(found.last.outputs[0], "Reshape") else None


def _is_quantization_of(x: ir.Value | None, value: ir.Value) -> bool:
    """Whether a value is one scale or zero point for all of x, and is ready as soon as x is."""
    if quantizer := made_by(x, "DynamicQuantizeLinear"):
        return value in quantizer.outputs[1:]
    array = constant(value) if value.is_initializer() else None
    return array is not None and array.shape in ((), (1,))


def _take(
    found: _Projection, role: int | str, value: ir.Value | None, blocked: bool = False
) -> bool:
    """Note a constant that has one entry for all columns, or the same number for each."""
    if value is None or (array := constant(value)) is None:
        return False
    if blocked and array.size % found.columns == 0:
        found.parts[role] = value, array.reshape(found.columns, -1)
    elif not blocked and array.shape in ((), (1,), (found.columns,)):
        found.parts[role] = value, np.broadcast_to(array, (found.columns,))
    return role in found.parts


def _take_scale(found: _Projection) -> bool:
    cast = sole_reader(found.product.outputs[0], "Cast")
    if cast is None or not is_widening(cast) or not (last := sole_reader(cast.outputs[0], "Mul")):
        return False
    x = operand(found.product, 0)
    for own, other in either_order(made_by(other_operand(last, cast.outputs[0]), "Mul")):
        if _is_quantization_of(x, own) and _take(found, "scale", other):
            found.input_scale, found.last = own, last
            return True
    return False


def _merge(graph: ir.Graph, group: Sequence[_Projection]) -> None:
    first, widths = group[0], [each.columns for each in group]
    product = first.product
    nodes: list[ir.Node] = []

    def add(op_type: str, *inputs: ir.Value | None, domain: str = "", **settings: Any) -> ir.Value:
        node = ir.node(op_type, inputs, settings, domain=domain)
        node.name = f"{product.name}/merged/{op_type}_{len(nodes)}"
        node.outputs[0].name = f"{product.outputs[0].name}/merged/{len(nodes)}"
        nodes.append(node)
        return node.outputs[0]

    inputs = [
        _joined(graph, group, position) if position in first.parts else value
        for position, value in enumerate(product.inputs)
    ]
    settings = {
        name: sum(widths) if name == "N" else each.value
        for name, each in product.attributes.items()
    }
    value = add(product.op_type, *inputs, domain=product.domain, **settings)
    if first.input_scale is not None:
        scale = add("Mul", first.input_scale, _joined(graph, group, "scale"))
        value = add("Mul", add("Cast", value, to=int(ir.DataType.FLOAT)), scale)
    if any("bias" in each.parts for each in group):
        value = add("Add", value, _joined(graph, group, "bias"))
    if opset_of(graph) < 13:
        add("Split", value, axis=-1, split=widths)
    else:
        add("Split", value, add("Constant", value=ir.tensor(np.array(widths, np.int64))), axis=-1)
    nodes[-1].resize_outputs(len(group))
    graph.insert_before(product, nodes)
    for each, part in zip(group, nodes[-1].outputs, strict=True):
        replace(each.last, [], [part])


def _joined(graph: ir.Graph, group: Sequence[_Projection], role: int | str) -> ir.Value:
    """One initializer for all columns. Branches that share weights share this one too."""
    given = [each.parts[role] for each in group if role in each.parts]
    owners = {value.graph for value, _ in given}
    owner = (owners.pop() if len(owners) == 1 else None) or graph
    axis = group[0].column_axis if role == 1 else 0
    sources = [(each.parts[role][0].name if role in each.parts else None) for each in group]
    key = (*sources, *(each.columns for each in group), axis, given[0][1].ndim)
    known: dict[Hashable, ir.Value] = owner.meta.setdefault("joined", {})
    if key not in known:
        arrays = [
            each.parts[role][1] if role in each.parts else np.zeros(each.columns, given[0][1].dtype)
            for each in group
        ]
        array = np.concatenate([np.moveaxis(each, 0, axis) for each in arrays], axis)
        name = f"{group[0].product.outputs[0].name}/merged/{role}_{len(known)}_of_{owner.name}"
        known[key] = ir.Value(
            name=name,
            type=ir.TensorType(ir.DataType.from_numpy(array.dtype)),
            shape=ir.Shape(array.shape),
            const_value=ir.Tensor(array, name=name),
        )
        owner.register_initializer(known[key])
    return known[key]
