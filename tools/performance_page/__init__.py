"""Writes docs/performance.md, its appendix and its plots from the result files in docs/performance/."""
