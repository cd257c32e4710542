"""The portable backward kernels. Each computes the scores anew, so every gradient has one writer and no atomics."""
