"""Adapters, buffers, pipelines and replay. The only layer that imports a WebGPU runtime."""
