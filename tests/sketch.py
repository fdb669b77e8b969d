"""Writes graphs of many small nodes as expressions: `g.Add(g.Mul("x", 2.0), "y")`."""

import functools
import itertools

import numpy as np
import onnx
from onnx import helper
from support import assert_matches, kernels, make_model, node, open_session, reference

_NUMBERS = itertools.count()


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


class Sketch:
    """Operands are names, None, or constants. Python floats are float32, and ints int64."""

    def __init__(self, opset=18, constants=None):
        self.opset, self.nodes = opset, []
        self.constants = {} if constants is None else constants

    def __getattr__(self, op_type):
        return functools.partial(self._add, op_type)

    def _add(self, op_type, *operands, results=1, **attributes):
        outputs = [f"v{next(_NUMBERS)}" for _ in range(results)]
        self.nodes.append(node(op_type, map(self.name, operands), outputs, **attributes))
        return outputs if results > 1 else outputs[0]

    def name(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        name = f"c{next(_NUMBERS)}"
        self.constants[name] = np.float32(operand) if isinstance(operand, float) else operand
        return name

    def mean(self, x, axes, **attributes):
        if self.opset < 18:
            return self.ReduceMean(x, axes=axes, **attributes)
        return self.ReduceMean(x, axes, **attributes)

    def branch(self, write):
        """A subgraph with the one output `write(sketch)`. Its weights are the outer graph's."""
        inner = Sketch(self.opset, self.constants)
        result = onnx.ValueInfoProto(name=write(inner))
        return helper.make_graph(inner.nodes, f"branch{next(_NUMBERS)}", [], [result])

    def model(self, feeds, *outputs):
        return make_model(self.nodes, feeds, self.constants, outputs, self.opset)

    def check(self, feeds, *outputs, options=None, bound=1e-5):
        """Hold the graph against onnxruntime, and give the session."""
        model = self.model(feeds, *outputs)
        session = open_session(model, options)
        assert_matches(session.run(None, feeds), reference(model, feeds), bound)
        return session


def operators(session):
    """The operators of the graph as it was rewritten."""
    return [each.op_type for each in session.loaded.model.graph]


def families(session):
    """The kernels of the latest run without their tiles, and with every product as "matmul"."""
    steps = [dispatch.step for dispatch in session.program.latest.plan.dispatches]
    return [
        "matmul" if "MatMul" in type(step).__name__ else name.split()[0]
        for step, name in zip(steps, kernels(session), strict=True)
    ]
