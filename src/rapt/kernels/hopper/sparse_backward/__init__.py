"""The Hopper backward kernel for sparse attention. A program takes 64 heads of one token through its list.

| Warpgroups | Module | Role |
|---|---|---|
| 2 | `mainloop` | Gather blocks of rows, and hold dQ, half of the columns each. |
| 1 | `softmax` | Computes each block's P and dS. |
| 1 | `scatter` | Turns P and dS into dKV, 64 columns at a time, and adds 2 KB to the sums of each listed row. |

The deterministic mode runs it twice. The first pass gives dQ, and only bounds the sums. The second gives dQ's
registers to another scattering warpgroup, and adds in fixed point.
"""
