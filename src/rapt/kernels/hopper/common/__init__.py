"""Softmax, masking and accumulators that the Hopper attention kernels share."""
