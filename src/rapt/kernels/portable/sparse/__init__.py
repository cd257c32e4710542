"""The portable kernels of sparse attention."""
