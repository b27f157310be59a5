"""The CUDA backend: Triton."""
