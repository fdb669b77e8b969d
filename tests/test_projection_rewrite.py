"""The query, key and value projections as one product."""

import numpy as np
import pytest
from sketch import Sketch, families, floats, operators

from wgpu_ep.models.quantize import quantize_blocks

WIDTHS = 16, 8, 8
X = {"x": floats(2, 3, 64)}


def weight(width, seed):
    return floats(64, width, seed=seed)


def quantized(width, seed):
    """Weights, scale and zero point. Those of the first projection are per column."""
    random = np.random.default_rng(seed)
    shape = () if seed else (width,)
    values, zero_point = (
        random.integers(256, size=s, dtype=np.uint8) for s in ((64, width), shape)
    )
    return values, random.uniform(0.01, 0.02, shape).astype(np.float32), zero_point


def integer_chain(g, width, seed):
    x, x_scale, x_zero = g.DynamicQuantizeLinear("x", results=3)
    values, scale, zero = quantized(width, seed)
    return g.Mul(g.Cast(g.MatMulInteger(x, values, x_zero, zero), to=1), g.Mul(x_scale, scale))


def integer_to_float(g, width, seed):
    x, x_scale, x_zero = g.DynamicQuantizeLinear("x", results=3)
    values, scale, zero = quantized(width, seed)
    return g.MatMulIntegerToFloat(x, values, x_scale, scale, x_zero, zero, floats(width, seed=seed))


def four_bits(g, width, seed):
    packed, scales = quantize_blocks(weight(width, seed), 4, 32)
    return g.MatMulNBits("x", packed, scales.reshape(-1), K=64, N=width, bits=4, block_size=32)


PRODUCTS = {
    "MatMul": lambda g, width, seed: g.MatMul("x", weight(width, seed)),
    "Gemm": lambda g, width, seed: g.Gemm("x", weight(width, seed).T, floats(width), transB=1),
    "MatMulInteger": integer_chain,
    "MatMulIntegerToFloat": integer_to_float,
    "DynamicQuantizeMatMul": lambda g, *which: g.DynamicQuantizeMatMul("x", *quantized(*which)),
    "MatMulNBits": four_bits,
}


def heads(g, x):
    return g.Reshape(x, [6, -1, 4])


def project(g, product):
    """The key has no bias, as in Whisper."""
    parts = [product(g, width, seed) for seed, width in enumerate(WIDTHS)]
    biased = g.Add(floats(16), parts[0]), parts[1], g.Add(parts[2], floats(8))
    return [heads(g, part) for part in biased]


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("op_type", PRODUCTS)
def test_three_projections_are_one_product(op_type, opset):
    g = Sketch(opset)
    feeds = {"x": X["x"].reshape(6, 64)} if op_type == "Gemm" else X
    session = g.check(feeds, *project(g, PRODUCTS[op_type]))
    assert operators(session).count(op_type) == 1
    assert families(session).count("matmul") == 1


def beside(g, other):
    return heads(g, g.MatMul("x", weight(8, 1))), other


NEAR_MISSES = {
    "another input": lambda g: beside(g, heads(g, g.MatMul(g.Neg("x"), weight(8, 2)))),
    "a fed weight": lambda g: beside(g, heads(g, g.MatMul("x", "w"))),
    "no heads": lambda g: beside(g, g.Relu(g.MatMul("x", weight(8, 2)))),
    "a bias for each row": lambda g: beside(
        g, heads(g, g.Add(g.MatMul("x", weight(8, 2)), floats(3, 1)))
    ),
    "another alpha": lambda g: [
        heads(g, g.Gemm(flat, weight(8, 1), alpha=alpha))
        for flat in [g.Reshape("x", [6, 64])]
        for alpha in (1.0, 2.0)
    ],
}


@pytest.mark.parametrize("miss", NEAR_MISSES)
def test_near_projections_stay_apart(miss):
    g = Sketch()
    session = g.check({**X, "w": weight(8, 3)}, *NEAR_MISSES[miss](g))
    assert families(session).count("matmul") == 2


def test_branches_share_the_merged_weights():
    g = Sketch()
    weights = [g.name(weight(8, seed)) for seed in range(2)]

    def both(op_type):
        return g.branch(
            lambda b: getattr(b, op_type)(*(heads(b, b.MatMul("x", each)) for each in weights))
        )

    g.If("adds", then_branch=both("Add"), else_branch=both("Sub"))
    session = g.check({**X, "adds": np.array(False)})
    assert families(session).count("matmul") == 1
    shapes = [value.shape for value in session.loaded.model.graph.initializers.values()]
    assert [list(shape) for shape in shapes if len(shape) == 2] == [[64, 16]]
