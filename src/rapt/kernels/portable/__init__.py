"""Kernels in plain Triton, for NVIDIA and AMD GPUs and for the interpreter."""
