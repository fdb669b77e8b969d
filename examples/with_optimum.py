"""optimum's ORTModel on the GPU: python with_optimum.py TEXT..."""

import sys

import torch
from optimum.onnxruntime import ORTModel, ORTModelForFeatureExtraction
from transformers import AutoTokenizer

import wgpu_ep

MODEL = "Xenova/all-MiniLM-L6-v2"


def load() -> ORTModel:
    return ORTModelForFeatureExtraction.from_pretrained(
        MODEL, subfolder="onnx", file_name="model_quantized.onnx"
    )


def move_to_gpu(model: ORTModel) -> None:
    """ORTModel's constructor needs onnxruntime's own session, so ours replaces it afterwards."""
    model.session = model.model = wgpu_ep.InferenceSession(model.path)


def embed(model: ORTModel, texts: list[str]) -> torch.Tensor:
    tokens = AutoTokenizer.from_pretrained(MODEL)(texts, padding=True, return_tensors="pt")
    states = model(**tokens).last_hidden_state * tokens["attention_mask"].unsqueeze(-1)
    return torch.nn.functional.normalize(states.sum(dim=1))


if __name__ == "__main__":
    texts = sys.argv[1:] or ["A cat sleeps.", "A kitten naps.", "Stocks fell sharply."]
    model = load()
    move_to_gpu(model)
    vectors = embed(model, texts)
    for text, vector in zip(texts, vectors, strict=True):
        print(f"{vector @ vectors[0]:6.3f}  {text}")
