"""fastembed on the GPU: python with_fastembed.py TEXT..."""

import sys
from pathlib import Path

from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

import wgpu_ep

MODEL = "Xenova/all-MiniLM-L6-v2"

TextEmbedding.add_custom_model(
    MODEL,
    PoolingType.MEAN,
    normalization=True,
    sources=ModelSource(hf=MODEL),
    dim=384,
    model_file="onnx/model_quantized.onnx",
)


def move_to_gpu(embedder: TextEmbedding) -> None:
    """fastembed takes no session as an argument, so ours replaces the one that it made."""
    encoder = embedder.model
    encoder.model = wgpu_ep.InferenceSession(Path(encoder.model._model_path))


if __name__ == "__main__":
    texts = sys.argv[1:] or ["A cat sleeps.", "A kitten naps.", "Stocks fell sharply."]
    embedder = TextEmbedding(MODEL)
    move_to_gpu(embedder)
    vectors = list(embedder.embed(texts))
    for text, vector in zip(texts, vectors, strict=True):
        print(f"{vector @ vectors[0]:6.3f}  {text}")
