"""The tile of the MLA and sparse kernels."""

from rapt.dispatch.impl import Rule

# The rows of a program of the Hopper sparse and latent kernels, the keys of their blocks, and their values' width.
RELAY_ROWS, RELAY_KEYS, RELAY_V_DIM = 64, 64, 512
# The blocks that they hold at once.
RELAY_STAGES = 2

RELAY_DIMS = Rule(
    lambda problem, _: problem.dim in (RELAY_V_DIM, RELAY_V_DIM + 64) and problem.v_dim == RELAY_V_DIM,
    "takes head dims 512 and 576 with v_dim 512, not {problem.dim} with {problem.v_dim}",
)
