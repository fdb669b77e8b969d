"""One module for each family of operators: lowerings beside their pass classes."""

from wgpu_ep.ops import (
    elementwise,
    embedding,
    indexing,
    integer_matmul,
    normalization,
    qattention,
    quantization,
    shapes,
)

__all__ = [
    "elementwise",
    "embedding",
    "indexing",
    "integer_matmul",
    "normalization",
    "qattention",
    "quantization",
    "shapes",
]
