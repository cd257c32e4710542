"""What the forward kernel's roles do differently in its 8-bit modes.

| Call | Q K^T | P V | K comes | V comes |
|---|---|---|---|---|
| `quantize="qk"` | INT8 | 16-bit | from `passes.quantize` | as it is |
| `quantize="qkv"` | INT8 | FP8 | from that pass | from that pass |
| FP8 inputs | FP8 | FP8 | as it is | from that pass, which only transposes it |
| FP8 inputs, paged | FP8 | FP8 | by `gather` | by `gather`, which transposes it |

An 8-bit wgmma needs V transposed. A copy of a paged cache would have no useful bound on its size.
"""
