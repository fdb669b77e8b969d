"""Holds one node against onnxruntime at several shapes on one session."""

from dataclasses import dataclass, field

import numpy as np
from onnx import helper
from support import assert_matches, kernels, make_model, node, open_session, reference


def normal(*shape, dtype=np.float32, seed=0):
    return (np.random.default_rng([seed, *shape]).normal(size=shape) * 3).astype(dtype)


def whole(low, high, *shape, dtype=np.int64, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


@dataclass
class Fixed:
    """An input that is an initializer."""

    value: object


@dataclass
class Computed:
    """An integer or bool input that the GPU computes, so that the host cannot do the work."""

    array: np.ndarray


@dataclass
class Case:
    op_type: str
    inputs: object  # a function of a size, which gives the node's inputs
    attributes: dict = field(default_factory=dict)
    opset: int = 21
    outputs: int = 1
    kernel: str | None = "map"  # None if the host does the work
    bound: float = 1e-5

    def __str__(self):
        settings = (f"{name}={value}" for name, value in self.attributes.items())
        return "-".join([self.op_type, str(self.opset), *settings])

    def build(self, size):
        nodes, feeds, constants, names = [], {}, {}, []
        for position, given in enumerate(self.inputs(size)):
            name = "" if given is None else f"x{position}"
            names.append(name)
            if isinstance(given, Fixed):
                constants[name] = given.value
            elif isinstance(given, Computed):
                # Floats hold only 24 bits, so the two halves of a word travel apart.
                high, low = np.divmod(given.array.astype(np.int64), 1 << 16)
                feeds |= {f"{name}h": np.float32(high << 16), f"{name}l": np.float32(low)}
                word = helper.TensorProto.UINT32 if given.array.dtype.kind == "u" else 6
                to = helper.np_dtype_to_tensor_dtype(given.array.dtype)
                nodes += [
                    node("Cast", [name + half], [name + half + "i"], to=word) for half in "hl"
                ]
                nodes.append(node("Add", [f"{name}hi", f"{name}li"], [f"{name}i"]))
                nodes.append(node("Cast", [f"{name}i"], [name], to=to))
            elif given is not None:
                feeds[name] = np.asarray(given)
        outputs = [f"y{position}" for position in range(self.outputs)]
        nodes.append(node(self.op_type, names, outputs, **self.attributes))
        return make_model(nodes, feeds, constants, opset=self.opset), feeds

    def run(self, size=0, options=None):
        model, feeds = self.build(size)
        return open_session(model, options).run(None, feeds)

    def check(self, options=None, sizes=(5, 11), plans=1):
        model, _ = self.build(sizes[0])
        session = open_session(model, options)
        for size in sizes:
            _, feeds = self.build(size)
            assert_matches(session.run(None, feeds), reference(model, feeds), self.bound)
            assert self.kernel in kernels(session) if self.kernel else not kernels(session)
        assert session.program.plans_made <= plans


def on(op_type, *inputs, opset=21, **attributes):
    """A case with the same inputs at every size."""
    return Case(op_type, lambda _: inputs, attributes, opset)
