"""What runs kernels: the launch, its replay, scratch memory, and all that differs between Triton releases."""
