"""Transformers written as ONNX files, from pretrained checkpoints or seeded weights."""

from wgpu_ep.models.catalogue import PRETRAINED, SEEDED, pretrained, seeded
from wgpu_ep.models.forms import FORMS

__all__ = ["FORMS", "PRETRAINED", "SEEDED", "pretrained", "seeded"]
