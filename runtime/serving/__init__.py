"""Serving a Synthesizer from NVIDIA's Triton Inference Server."""
