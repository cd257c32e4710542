"""Kernels that write a KV cache."""
