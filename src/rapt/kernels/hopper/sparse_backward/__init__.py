"""The Hopper backward kernel for sparse attention. A program takes 64 heads of one token through its list.

Every listed row gets 2 KB of fp32 additions, which L2 takes more slowly than the tensor cores make them. So one
warpgroup does nothing else, and the others need not hide their own latencies:

| Warpgroups | Module | Role |
|---|---|---|
| 2 | `mainloop` | Gather a block of rows, compute its P and dS, and hold dQ, half of the columns each. |
| 1 | `scatter` | Turns P and dS into the block's dKV, 64 columns at a time, and adds those to the sums. |
"""
