"""Kernels in Gluon for the H100 and H200: persistent, warp-specialised, TMA and wgmma."""
