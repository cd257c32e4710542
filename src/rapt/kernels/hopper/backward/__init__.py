"""The Hopper backward kernel. It computes the scores once, and adds each Q tile's share of dQ to fp32 sums in L2.

| Warps | Module | Role |
|---|---|---|
| 2 x 4 | `consumer`, `mainloop_*` | The five products. A mainloop returns dK, in parts, and dV, unscaled. |
| 2 x 1 | `producer` | One claims blocks and loads tiles by TMA, and one loads the LSEs and deltas. |
| 2 x 1 | `reducer` | Add dQ and store dK and dV, by TMA. `postprocess` rounds dQ's sums, beside the kernel. |

Scores are transposed, keys by tokens, so dK and dV stay in registers. What registers those leave decides how much of a
step can overlap, so head dims differ in the order of the same five products.

A product with both operands in shared memory takes all its bandwidth, and loads and stores wait. So such products run
over arithmetic, and loads and stores go under those that take an operand from registers. A warp is held up while it
issues a product, so most of that overlap is with the other warpgroup's.
"""
