"""The tile of the MLA and sparse kernels."""

from rapt.dispatch.impl import Rule

# The rows of a program of the Hopper sparse and latent kernels, the keys of their blocks, and their values' width.
MLA_BLOCK_M, MLA_BLOCK_N, MLA_V_DIM = 64, 64, 512
# The blocks that they hold at once.
MLA_STAGES = 2

MLA_DIMS = Rule(
    lambda problem, _: problem.dim in (MLA_V_DIM, MLA_V_DIM + 64) and problem.v_dim == MLA_V_DIM,
    "takes head dims 512 and 576 with v_dim 512, not {problem.dim} with {problem.v_dim}",
)
