"""Triton kernels that run before and after either family's attention kernels: the planner, combine, backward passes."""
