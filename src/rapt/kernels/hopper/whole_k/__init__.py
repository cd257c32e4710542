"""The Hopper kernel for small calls and short sequences that are not paged.

A call is *crowded* if its tiles do not all run at once, unless they are few and long. Blocks are then shorter, so that
an SM holds up to four programs, and one's products hide another's start-up. On a long sequence the kernel is bound by
L2, since each tile reads all the keys for only 64 rows; `heuristics.py` weighs that against the forward kernel.
"""
