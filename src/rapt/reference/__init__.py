"""The `torch` back end: plain PyTorch in fp32, sharing no arithmetic with the kernels. Private."""
