"""If. Only the branch that is taken is lowered, and each gets a plan of its own."""

from collections.abc import Callable
from typing import TypeAlias

from wgpu_ep.dtypes import BOOL
from wgpu_ep.lowering import Lowering, require, require_type
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Tensor, describe

# How a graph attribute arrives: calling it lowers the graph and gives its outputs.
Body: TypeAlias = Callable[[], list[Tensor]]


@operator("If")
def branch(graph: Lowering, cond: Tensor, *, then_branch: Body, else_branch: Body) -> list[Tensor]:
    require_type("cond", cond, BOOL)
    require(cond.size == 1, f"cond has shape {describe(cond.shape)}, but must hold one value")
    (taken,) = graph.integers(cond)
    return then_branch() if taken else else_branch()
