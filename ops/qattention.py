"""com.microsoft.QAttention, as six stages.

| stage              | where it runs                                          |
| ------------------ | ------------------------------------------------------ |
| project            | the integer matmul family                              |
| dequantize-scatter | the projection's epilogue; heads are views of its rows |
| past-state         | copies the past into the present                       |
| present-state      | appends the new keys and values to it                  |
| mask               | the score function of attend                           |
| attend             | the attend family                                      |
"""

from typing import Literal

from wgpu_ep.dtypes import FLOAT16, FLOAT32, INT8, UINT8
from wgpu_ep.lowering import Lowering, require, require_rank, require_shape, require_type
from wgpu_ep.ops.attend import attend, scaled_score
from wgpu_ep.ops.attention_mask import masked_score
from wgpu_ep.ops.integer_matmul import integer_matmul
from wgpu_ep.ops.kv_cache import extend_cache
from wgpu_ep.registry import MICROSOFT, operator
from wgpu_ep.tensor import Tensor


@operator("QAttention", MICROSOFT)
def qattention(
    graph: Lowering,
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None = None,
    input_zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
) -> tuple[Tensor, Tensor | None]:
    require_type("input", input, UINT8)
    require_type("weight", weight, UINT8, INT8)
    require_type("bias", bias, FLOAT32, FLOAT16)
    require_type("input_scale", input_scale, bias.dtype)
    require_type("weight_scale", weight_scale, bias.dtype)
    require_rank("input", input, 3)
    require_rank("weight", weight, 2)
    width = weight.shape[1]
    require(
        num_heads > 0 and width > 0 and width % (3 * num_heads) == 0,
        f"weight has {width} columns, which is not 3 x num_heads ({num_heads}) x a head size",
    )
    require_shape("bias", bias, (width,))

    def vector(name: str, tensor: Tensor | None, columns: int) -> Tensor | None:
        if tensor is None:
            return None
        counts = "1" if columns == 1 else f"1 or {columns}"
        require(tensor.size in (1, columns), f"{name} has {tensor.size} values, not {counts}")
        return graph.reshape(tensor, (tensor.size,))

    zero_points = (
        vector("input_zero_point", input_zero_point, 1),
        vector("weight_zero_point", weight_zero_point, width),
    )
    scales = vector("input_scale", input_scale, 1), vector("weight_scale", weight_scale, width)
    sums = integer_matmul(graph, input, weight, *zero_points, stage="project")
    first, second, shift = (each.broadcast(sums.shape).at() for each in (*scales, bias) if each)
    qkv = graph.map(
        bias.dtype, sums.shape, sums.at().to("f32") * (first * second) + shift, "project"
    )
    return self_attention(
        graph,
        qkv,
        mask_index,
        past,
        heads=num_heads,
        causal=unidirectional == 1,  # onnxruntime takes 2 and -1 for false
        scale=scale,
        fill=mask_filter_value,
    )


def self_attention(
    graph: Lowering,
    qkv: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    *,
    heads: int,
    causal: bool,
    scale: float,
    fill: float,
) -> tuple[Tensor, Tensor | None]:
    """From the projection, [batch, length, 3 * hidden], to the output and the present."""
    batch, length, width = qkv.shape
    head_size = int(width // (3 * heads))
    parts = graph.reshape(qkv, (batch, length, 3, heads, head_size)).transposed(2, 0, 3, 1, 4)
    state = parts.sliced(0, 1, 2)
    if past is not None:
        require(graph.wants(1), "it has a past input but no present output")
        require_type("past", past, qkv.dtype)
        require_rank("past", past, 5)
        require_shape("past", past, (2, batch, heads, past.shape[3], head_size))
    if graph.wants(1):
        state = extend_cache(graph, past, state)
    sizes = batch, length, state.shape[3]
    score = scaled_score(scale, head_size)
    score, end = masked_score(graph, score, mask, sizes, causal=causal, fill=fill)
    out = attend(
        graph, parts.picked(0, 0), state.picked(0, 0), state.picked(0, 1), score, end_key=end
    )
    return graph.reshape(out, (batch, length, heads * head_size)), state if graph.wants(1) else None
