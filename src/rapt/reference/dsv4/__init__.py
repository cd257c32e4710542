"""The DeepSeek-V4 kernels in PyTorch."""
