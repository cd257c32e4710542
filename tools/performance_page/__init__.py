"""Writes docs/performance.md and its plots from one result file of `rapt bench --json`."""
