"""Jit helpers that both kernel families share.

A helper runs in its caller's dialect, and Gluon cannot create a tensor without a layout, so helpers here never
create one: callers pass in indices and initial state.
"""
