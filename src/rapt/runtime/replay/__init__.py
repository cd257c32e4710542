"""Turns a call's host code into a short program, once for each form of call.

Validation, selection, layout and the launchers are written once, as plain Python over tensors. `Replays` runs them on
symbolic sizes and addresses. Each branch that they take becomes a guard, and what is left is straight-line arithmetic
that allocates, fills in the kernels' parameters and calls the driver.
"""
