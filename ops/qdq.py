"""The internal operator of the QDQ rewrite."""

import functools
import math
from typing import Any, Literal

from wgpu_ep.dtypes import FLOAT32, is_byte
from wgpu_ep.graph.rewrites.fused import INTERNAL
from wgpu_ep.lowering import Lowering
from wgpu_ep.ops.control_flow import Body
from wgpu_ep.ops.convolution import conv, conv_integer, per_filter
from wgpu_ep.ops.float_matmul import finish_gemm, gemm, gemm_operands
from wgpu_ep.ops.quantized_matmul import matmul_integer_to_float
from wgpu_ep.registry import operator, with_attributes_of
from wgpu_ep.tensor import Tensor

_MOST_TERMS = (2**31 - 1) // 255**2  # a longer sum could overflow, where floats do not


@operator("FusedQuantizedProduct", INTERNAL)
@functools.partial(with_attributes_of, gemm)
@functools.partial(with_attributes_of, conv)
def fused_quantized_product(
    graph: Lowering,
    float_a: Tensor,
    float_b: Tensor,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    product: Literal["MatMul", "Gemm", "Conv"],
    scale_axis: int,
    plain: Body,
    **attributes: Any,
) -> Tensor:
    """Lowers `plain` unless the scales can move out of the sum.

    That takes one scale for all of a, and one for all of b or for each of its outputs.
    """
    types = {each.dtype for each in (float_a, float_b, a_scale, b_scale)}
    if types != {FLOAT32} or not is_byte(a.dtype) or not is_byte(b.dtype) or b.rank < 2:
        return plain()[0]
    flip_a, flip_b = attributes.pop("transA", 0), attributes.pop("transB", 0)
    output_axis = 0 if product == "Conv" or flip_b else b.rank - 1
    terms = math.prod(b.shape[1:]) if output_axis == 0 else b.shape[-2]
    per_output = scale_axis % b.rank == output_axis
    if terms > _MOST_TERMS or not _are_single(a_scale, a_zero):
        return plain()[0]
    if not per_output and not _are_single(b_scale, b_zero):
        return plain()[0]

    a_scale, a_zero = graph.reshape(a_scale, ()), a_zero and graph.reshape(a_zero, ())
    if product == "Conv":
        sums = conv_integer(graph, a, b, a_zero, b_zero, **attributes)
        single = b_scale.size == 1
        b_scale = (
            graph.reshape(b_scale, ())
            if single
            else per_filter(graph, "scale", b_scale, sums.shape)
        )
        value = sums.at().to("f32") * (a_scale.at() * b_scale.broadcast(sums.shape).at())
        scaled = graph.map(FLOAT32, sums.shape, value)
        return finish_gemm(graph, scaled, bias and per_filter(graph, "B", bias, sums.shape))
    if product == "Gemm":
        a, b = gemm_operands(a, b, flip_a, flip_b)
    scaled = matmul_integer_to_float(graph, a, b, a_scale, b_scale, a_zero, b_zero)
    return finish_gemm(graph, scaled, bias, **attributes)


def _are_single(scale: Tensor, zero_point: Tensor | None) -> bool:
    return scale.size == 1 and (zero_point is None or zero_point.size == 1)
