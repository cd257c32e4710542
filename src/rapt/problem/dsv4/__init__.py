"""What the DeepSeek-V4 kernels are asked, and the checks of the public ones."""
