"""Plants faults in the GPU side of a model, leaving onnxruntime's side as it is."""

import dataclasses
import functools

from wgpu_ep import registry
from wgpu_ep.expression import INDEX, Parameter, select
from wgpu_ep.ops import register_all

register_all()


def lowering_of(op_type):
    return next(v[-1].lower for (_, name), v in registry.OPERATORS.items() if name == op_type)


def plant(monkeypatch, op_type, node_name, wrong):
    """Lower one node with `wrong(lower, graph, *inputs, **attributes)`; None means every node."""

    def wrapped(lower):
        @functools.wraps(lower)
        def planted(graph, *inputs, **attributes):
            if node_name in (None, graph.source.name):
                return wrong(lower, graph, *inputs, **attributes)
            return lower(graph, *inputs, **attributes)

        return planted

    for key, versions in list(registry.OPERATORS.items()):
        if key[1] == op_type:
            changed = [dataclasses.replace(each, lower=wrapped(each.lower)) for each in versions]
            monkeypatch.setitem(registry.OPERATORS, key, changed)


def large_epsilon(lower, graph, *inputs, **attributes):
    return lower(graph, *inputs, **{**attributes, "epsilon": 1e-5})


def tanh_gelu(lower, graph, *inputs):
    return lowering_of("FastGelu")(graph, *inputs)


def scale_off(lower, graph, input, weight, *others, **attributes):
    head_size = weight.shape[1] // 3 // attributes["num_heads"]
    return lower(graph, input, weight, *others, **{**attributes, "scale": 1.02 / head_size**0.5})


def zero_point_off(lower, graph, a, b, a_zero_point, *others):
    moved = graph.map(a_zero_point.dtype, (), a_zero_point.at().to("i32") + 1)
    return lower(graph, a, b, moved, *others)


def one_nan(lower, graph, *inputs, **attributes):
    right = lower(graph, *inputs, **attributes)
    nan = Parameter("f32", value=float("nan"))
    return graph.map(right.dtype, right.shape, select(INDEX < 1, nan, right.at()))
