"""The pass that turns 16-bit q, k and v into the operands of `quantize`. `Quantized` has their shapes.

- **Means.** Any vector may be taken from all of a request's keys, if its product with each query goes back into that
  row's scores. So the mean of a few evenly spaced keys will do, which a small kernel finds
  first. Values lose theirs only in the columns where it outweighs their deviation, and is nearer to the
  first value than 0 is: a sink token's value is near 0, and would otherwise take on the mean's rounding error.
- **Rotation.** Queries and keys are multiplied by a Hadamard matrix, which keeps their products and spreads an outlier
  channel over its neighbours. Its rows' signs are a bent function, so that a constant vector stays flat too.
- **Blocks.** A request's keys fill whole blocks of their own, with zeros for those that no row sees. So a block is one
  TMA box and no scale is shared between requests. See `first_block`.
- **q and k** are INT8. A query has its own scale. Key j of a block has scale `j // 2 % 4`: those are the columns that
  one thread holds of an MMA's result, so a thread needs one scale for each row and block.
- **v** is e4m3, with a scale for each block. It is stored as [dim, keys], since an 8-bit wgmma needs the summed axis
  contiguous. Key 8a + 2b + c of each 16 lies at 4b + 2a + c, the order in which a thread holds its weights.
- A number that is not finite makes its scale NaN, since INT8 has none.
"""
