"""The Triton that the kernels are written against in this process."""

import triton

RELEASE = tuple(int(part) for part in triton.__version__.split(".")[:2])
