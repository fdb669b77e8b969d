"""The internal operators that rewrites make, other than attention.

Each takes the nodes that it stands for as `plain`, and lowers those if the shapes do not suit it.
`rest` is whatever else they read.
"""

from collections.abc import Sequence

from wgpu_ep.dtypes import FLOATS
from wgpu_ep.expression import INDEX, select
from wgpu_ep.graph.rewrites.fused import INTERNAL
from wgpu_ep.lowering import Lowering
from wgpu_ep.ops.control_flow import Body
from wgpu_ep.ops.elementwise import elementwise, gelu, tanh_gelu
from wgpu_ep.ops.normalization import normalize
from wgpu_ep.registry import operator
from wgpu_ep.tensor import Tensor, broadcast_shapes
from wgpu_ep.tracing import same


def suits_kernel(*tensors: Tensor) -> bool:
    """Whether tensors are of one float type, and none is a scalar or empty."""
    dtype = tensors[0].dtype
    return dtype in FLOATS and all(
        each.dtype == dtype and each.rank > 0 and each.size > 0 for each in tensors
    )


@operator("FusedNorm", INTERNAL)
def fused_norm(
    graph: Lowering,
    x: Tensor,
    *rest: Tensor,
    axes: Sequence[int],
    epsilon: float,
    centered: int,
    plain: Body,
) -> Tensor:
    trailing = sorted(axis - x.rank if axis >= 0 else axis for axis in axes)
    if not suits_kernel(x) or trailing != list(range(-x.rank, 0))[-len(axes) :]:
        return plain()[0]
    return normalize(graph, x, None, None, epsilon, axis=trailing[0], centered=bool(centered)).out


@operator("FusedGelu", INTERNAL)
def fused_gelu(graph: Lowering, x: Tensor, *rest: Tensor, exact: int, plain: Body) -> Tensor:
    if not suits_kernel(x):
        return plain()[0]
    return elementwise(graph, gelu if exact else tanh_gelu, None, x)


@operator("FusedRotary", INTERNAL)
def fused_rotary(
    graph: Lowering,
    x: Tensor,
    front: Tensor,
    back: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    axis: int,
    plain: Body,
) -> Tensor:
    if not suits_kernel(x, cos, sin) or axis not in (-1, x.rank - 1):
        return plain()[0]
    half = x.shape[-1] // 2
    halves = x.sliced(x.rank - 1, 0, half), x.sliced(x.rank - 1, half, half)
    if x.shape[-1] != 2 * half or not all(map(_is_same_view, (front, back), halves)):
        return plain()[0]
    if broadcast_shapes(x.shape, cos.shape, sin.shape) != x.shape:
        return plain()[0]
    in_front = INDEX % x.shape[-1] < half
    partner = x.at(select(in_front, INDEX + half, INDEX - half))
    turned = select(in_front, partner.apply("-{0}"), partner)
    value = x.at() * cos.broadcast(x.shape).at() + turned * sin.broadcast(x.shape).at()
    return graph.map(x.dtype, x.shape, value)


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    if first.storage is not second.storage or first.shape != second.shape:
        return False
    steps = zip(first.shape, first.strides, second.strides, strict=True)
    return first.offset == second.offset and all(same(size, 1) or a == b for size, a, b in steps)
