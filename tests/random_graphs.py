"""Grows a random graph, one step at a time, from the values that it has so far."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto
from support import make_model, node, reference

OPSET = 18
STEPS = []
SMOOTH = "Cos Elu Erf HardSigmoid HardSwish LeakyRelu Mish Sigmoid Sin Softplus Softsign Tanh"


class Value(NamedTuple):
    """A float tensor. Only an exact one may be rounded or compared, where an ulp would show."""

    name: str
    shape: tuple[int, ...]
    exact: bool


def step(function):
    STEPS.append(function)
    return function


class RandomGraph:
    def __init__(self, seed, steps=7):
        self.random = np.random.default_rng(seed)
        shape = tuple(self.pick([1, 2, 3, 4, 5, 8, 17]) for _ in range(self.pick([1, 2, 3, 3, 4])))
        self.feeds = {"x": self.quarters(shape), "z": self.quarters(shape)}
        self.nodes, self.constants = [], {}
        values = [Value(name, shape, True) for name in self.feeds]
        while len(values) < 2 + steps:
            self.values, count = values, len(self.nodes)
            source = self.pick([*values, *values[-1:] * len(values)])
            name, exact = self.pick(STEPS)(self, source) or (None, False)
            result = name and reference(self.model([name]), self.feeds)[0]
            # Large values would make the later steps ill-conditioned.
            if name and 0 < result.size < 20_000 and result.ndim < 6 and abs(result).max() < 100:
                values.append(Value(name, result.shape, exact and source.exact))
            else:
                del self.nodes[count:]
        read = {name for each in self.nodes for name in each.input}
        self.outputs = [v.name for v in values[2:] if v.name not in read or self.pick([0, 0, 0, 1])]

    def model(self, outputs):
        return make_model(self.nodes, self.feeds, self.constants, outputs, OPSET)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def quarters(self, shape):
        """Small multiples of a quarter, whose sums and products are exact."""
        return np.asarray(self.random.integers(-8, 9, shape) / 4, np.float32)

    def axis(self, value):
        return int(self.random.integers(-len(value.shape), len(value.shape)))

    def partner(self, value):
        """Another value of the same shape, or a constant that broadcasts to it."""
        alike = [each for each in self.values if each.shape == value.shape]
        if self.pick([0, 1, 1]):
            return self.pick(alike)
        shape = [self.pick([1, size]) for size in value.shape[self.pick([0, 1]) :]]
        return Value(self.constant(self.quarters(shape)), tuple(shape), True)

    def constant(self, array):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(array)
        return name

    def add(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"v{len(self.nodes)}_{position}" for position in range(outputs)]
        given = [each.name if isinstance(each, Value) else each for each in inputs]
        given = [each if isinstance(each, str) else self.constant(each) for each in given]
        self.nodes.append(node(op_type, given, names, **attributes))
        return names[0] if outputs == 1 else names


@step
def smooth(g, x):
    return g.add(g.pick(SMOOTH.split()), x), False


@step
def piecewise(g, x):
    jumps = ["Floor", "Ceil", "Round", "Sign"] * x.exact
    return g.add(g.pick(["Abs", "Neg", "Relu", *jumps]), x), True


@step
@step  # twice as likely
def binary(g, x):
    other, op_type = g.partner(x), g.pick(["Add", "Sub", "Mul", "Min", "Max"])
    return g.add(op_type, *g.pick([(x, other), (other, x)])), other.exact


@step
def divide(g, x):
    return g.add("Div", x, g.add("Add", g.add("Abs", g.partner(x)), np.float32(1))), False


@step
def choose(g, x):
    other = g.partner(x)
    if x.exact and other.exact:
        condition = g.add(g.pick(["Less", "Equal", "GreaterOrEqual"]), x, other)
        return g.add("Where", g.pick([condition, g.add("Not", condition)]), x, g.quarters(())), True
    return None


@step
def through_integers(g, x):
    if x.exact:
        kind = g.pick([TensorProto.INT8, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL])
        return g.add("Cast", g.add("Cast", x, to=kind), to=TensorProto.FLOAT), True
    return None


@step
def transpose(g, x):
    return x.shape and (g.add("Transpose", x, perm=g.random.permutation(len(x.shape))), True)


@step
def reshape(g, x):
    if not x.shape or g.pick([0, 0, 1]):
        return g.add("Unsqueeze", x, [g.pick([0, -1])]), True
    if g.pick([0, 1]):
        return g.add("Flatten", x, axis=g.axis(x)), True
    return g.add("Reshape", x, g.add("Concat", g.add("Shape", x, start=-1), [-1], axis=0)), True


@step
def expand(g, x):
    if g.pick([0, 1]):
        return g.add("Expand", x, [2, *(g.pick([1, 3]) if n == 1 else 1 for n in x.shape)]), True
    return x.shape and (g.add("Tile", x, [g.pick([1, 1, 2]) for _ in x.shape]), True)


@step
def cut(g, x):
    start, stop, stride = g.pick([(1, 99, 1), (0, -1, 1), (0, 99, 2), (-1, -99, -1), (-2, 0, -3)])
    return x.shape and (g.add("Slice", x, [start], [stop], [g.axis(x)], [stride]), True)


@step
def split(g, x):
    if x.shape and (size := x.shape[axis := g.axis(x)]) > 1:
        return g.pick(g.add("Split", x, [size // 2, size - size // 2], axis=axis, outputs=2)), True
    return None


@step
def concat(g, x):
    other = g.pick([each for each in g.values if each.shape == x.shape])
    return x.shape and (g.add("Concat", x, other, axis=g.axis(x)), other.exact)


@step
def pad(g, x):
    pads, mode = g.random.integers(0, 2, 2 * len(x.shape)), g.pick(["constant", "edge"])
    return x.shape and (g.add("Pad", x, pads, mode=mode), True)


@step
def gather(g, x):
    if x.shape:
        size = x.shape[axis := g.axis(x)]
        indices = g.random.integers(-size, size, g.pick([(), (3,), (2, 2)]))
        return g.add("Gather", x, np.asarray(indices), axis=axis), True
    return None


@step
def gather_the_greatest(g, x):
    if x.shape and x.exact:
        where = g.add("ArgMax", x, axis=(axis := g.axis(x)))
        return g.add("GatherElements", g.add("Neg", x), where, axis=axis), True
    return None


@step
def reduce(g, x):
    kind, keep = g.pick(["Sum", "Max", "Min", "Mean", "L2", "LogSumExp"]), g.pick([0, 1])
    exact = kind in ("Sum", "Max", "Min")
    return x.shape and (g.add(f"Reduce{kind}", x, [g.axis(x)], keepdims=keep), exact)


@step
def accumulate(g, x):
    return x.shape and (g.add("CumSum", x, np.int64(g.axis(x)), reverse=g.pick([0, 1])), True)


@step
def softmax(g, x):
    return x.shape and (g.add(g.pick(["Softmax", "LogSoftmax"]), x, axis=g.axis(x)), False)


@step
def layer_norm(g, x):
    scale, bias = g.quarters(x.shape[-1:]), g.quarters(x.shape[-1:])
    return x.shape and (g.add("LayerNormalization", x, scale, bias, epsilon=0.1), False)


@step
def spelled_out_norm(g, x):
    if not x.shape:
        return None
    centred = g.pick([x, g.add("Sub", x, g.add("ReduceMean", x, [-1]))])
    variance = g.add("ReduceMean", g.add("Pow", centred, np.float32(2)), [g.pick([-1, -1, 0])])
    normal = g.add("Div", centred, g.add("Sqrt", g.add("Add", variance, np.float32(0.1))))
    return g.add("Add", g.add("Mul", normal, g.quarters(x.shape[-1:])), g.partner(x)), False


@step
def spelled_out_gelu(g, x):
    erf = g.add("Erf", g.add("Div", x, np.float32(g.pick([2**0.5, 2**0.5, 1.5]))))
    return g.add("Mul", g.add("Mul", x, g.add("Add", erf, np.float32(1))), np.float32(0.5)), False


@step
def project(g, x):
    weights = g.quarters((*x.shape[-1:], g.pick([1, 4, 7, 16])))
    return x.shape and (g.add("MatMul", x, weights), True)


@step
def attend(g, x):
    if (rank := len(x.shape)) < 2:
        return None
    keys = g.add("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = g.add("Div", g.add("MatMul", x, keys), np.float32(8))
    masked = g.add("Add", scores, g.quarters((x.shape[-2],)))
    return g.add("MatMul", g.add("Softmax", g.pick([scores, masked]), axis=-1), x), False


@step
@step  # twice as likely
def quantized_linear(g, x):
    if len(x.shape) < 2 or not x.exact:
        return None
    columns = g.pick([3, 8, 20])
    # Seven bits, so that onnxruntime is exact on a CPU without VNNI too.
    weights = g.random.integers(-64, 64, (x.shape[-1], columns), np.int8)
    quantized, scale, zero = g.add("DynamicQuantizeLinear", x, outputs=3)
    product = g.add("Cast", g.add("MatMulInteger", quantized, weights, zero), to=TensorProto.FLOAT)
    scaled = g.add("Mul", product, g.add("Mul", scale, g.quarters((columns,)) / 64))
    return g.add("Add", scaled, g.quarters((columns,))), False
