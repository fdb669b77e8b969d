"""Token embeddings with their layer normalization."""

import numpy as np

from wgpu_ep.dtypes import FLOATS, INT8, INT32, UINT8, Array
from wgpu_ep.errors import ModelError
from wgpu_ep.expression import Expr
from wgpu_ep.lowering import Lowering, require, require_rank, require_shape, require_type
from wgpu_ep.ops.folds import fold_rows
from wgpu_ep.ops.indexing import gathered
from wgpu_ep.ops.normalization import normalize
from wgpu_ep.ops.quantization import dequantized
from wgpu_ep.registry import MICROSOFT, operator
from wgpu_ep.tensor import Tensor


@operator("EmbedLayerNormalization", MICROSOFT)
def embed_layer_normalization(
    graph: Lowering,
    input_ids: Tensor,
    segment_ids: Tensor | None = None,
    word: Tensor | None = None,
    position: Tensor | None = None,
    segment: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    if not (word and position and gamma and beta):
        raise ModelError("it lacks a table, gamma or beta")
    for table in (word, position, segment or word):
        require_type("an embedding table", table, *FLOATS)
    terms = embedding_terms(graph, input_ids, segment_ids, word, position, segment, position_ids)
    shape = (*input_ids.shape, word.shape[1])
    total = graph.map(word.dtype, shape, sum(terms[1:], terms[0]), "norm")
    out = normalize(graph, total, gamma, beta, epsilon).out
    return out, mask_lengths(graph, mask, input_ids), total


@operator("QEmbedLayerNormalization", MICROSOFT)
def qembed_layer_normalization(
    graph: Lowering,
    input_ids: Tensor,
    segment_ids: Tensor | None = None,
    *inputs: Tensor | None,
    epsilon: float = 1e-12,
) -> tuple[Tensor, Tensor]:
    """`inputs` are five tables, the mask, then the tables' five scales and five zero points."""
    require(len(inputs) == 16, f"it has {len(inputs) + 2} inputs, not 18")
    tables, mask, scales, zero_points = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    word, position, segment, gamma, beta = tables
    if not (word and position and gamma and beta and scales[0]):
        raise ModelError("it lacks a table or a scale")
    dtype = scales[0].dtype

    def real(which: int, value: Expr) -> Expr:
        table, scale, zero_point = tables[which], scales[which], zero_points[which]
        if not (table and scale and zero_point):
            raise ModelError("a table lacks its scale or zero point")
        require_type("an embedding table", table, UINT8, INT8)
        require(scale.size == zero_point.size == 1, "scales and zero points must be scalars")
        return dequantized(value, graph.reshape(scale, ()).at(), graph.reshape(zero_point, ()).at())

    terms = embedding_terms(graph, input_ids, segment_ids, word, position, segment)
    values = [real(which, term) for which, term in enumerate(terms)]
    shape = (*input_ids.shape, word.shape[1])
    total = graph.map(dtype, shape, sum(values[1:], values[0]), "norm")
    scale = graph.map(dtype, gamma.shape, real(3, gamma.at()), "norm")
    bias = graph.map(dtype, beta.shape, real(4, beta.at()), "norm")
    return normalize(graph, total, scale, bias, epsilon).out, mask_lengths(graph, mask, input_ids)


def embedding_terms(
    graph: Lowering,
    input_ids: Tensor,
    segment_ids: Tensor | None,
    word: Tensor,
    position: Tensor,
    segment: Tensor | None,
    position_ids: Tensor | None = None,
) -> list[Expr]:
    """The word, position and segment embeddings at each element of [batch, length, hidden]."""
    require_type("input_ids", input_ids, INT32)
    require_rank("input_ids", input_ids, 2)
    require((segment is None) == (segment_ids is None), "segment_ids and its table go together")
    for table in (word, position, segment):
        if table is not None:
            require_rank("an embedding table", table, 2)
            require_shape("an embedding table", table, (table.shape[0], word.shape[1]))
    length, most = input_ids.shape[1], position.shape[0]
    if position_ids is None:
        require(
            length <= most, f"input_ids has {length} tokens a row, past the model's limit of {most}"
        )
        placed = position.sliced(0, 0, length).broadcast((*input_ids.shape, word.shape[1])).at()
    else:
        require_type("position_ids", position_ids, INT32)
        require_shape("position_ids", position_ids, input_ids.shape, (1, length))
        name, ids = graph.name_of(position_ids), position_ids.broadcast(input_ids.shape)
        placed = gathered(graph, position, ids, 0, name, wraps=False)
    terms = [gathered(graph, word, input_ids, 0, graph.name_of(input_ids), wraps=False), placed]
    if segment is not None and segment_ids is not None:
        require_shape("segment_ids", segment_ids, input_ids.shape)
        terms.append(
            gathered(graph, segment, segment_ids, 0, graph.name_of(segment_ids), wraps=False)
        )
    return terms


def mask_lengths(graph: Lowering, mask: Tensor | None, input_ids: Tensor) -> Tensor:
    batch = input_ids.shape[0]
    if mask is None:
        return graph.constant(0, INT32).broadcast((batch,))
    require_shape("mask", mask, input_ids.shape)
    if mask.is_on_host:
        return graph.host(_count_ones, mask, shape=(batch,))
    return fold_rows(graph, "sum", mask.at().equals(1).to("i32"), (batch,), mask.shape[1])


def _count_ones(mask: Array) -> Array:
    return np.asarray((mask == 1).sum(axis=1, dtype=np.int32))
