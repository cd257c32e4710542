"""Kernels in Gluon for the H100 and H200."""
