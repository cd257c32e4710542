"""The Hopper backward kernel. Each `mainloop_*` returns dK, in parts, and dV, unscaled.

Scores are transposed, keys by tokens, so dK and dV stay in registers. What registers those leave decides how much of a
step can overlap, so head dims differ in the order of the same five products.

A product with both operands in shared memory takes all its bandwidth, and loads and stores wait. So such products run
over arithmetic, and loads and stores go under those that take an operand from registers.
"""
