"""The `hopper` back end's pipeline for sparse attention."""

from rapt.pipelines import sparse_split
from rapt.pipelines.pipeline import Pipeline, Rule
from rapt.pipelines.rules import EVERY_HOPPER_KERNEL, POSITIVE_SCALE
from rapt.problem.hardware import Hardware
from rapt.problem.sparse import SparseOperands, SparseProblem
from rapt.problem.sparse_tiling import SparseTiling, SplitResults
from rapt.problem.sweeps import Sweep

RULES = (
    *EVERY_HOPPER_KERNEL,
    Rule(
        lambda problem, _: problem.dim in (512, 576) and problem.v_dim == 512,
        "takes head dims 512 and 576 with v_dim 512, not {problem.dim} with {problem.v_dim}",
    ),
    POSITIVE_SCALE,
    Rule(lambda problem, _: problem.aligned, "needs q, kv, extra_kv and out with contiguous rows aligned to 16 bytes"),
)


def _configure(problem: SparseProblem, hardware: Hardware) -> SparseTiling:
    # The queries and two blocks fill shared memory.
    return sparse_split.tile(problem, hardware, Sweep(64, 64, 4, 2, 128))


def _launch(problem: SparseProblem, tiling: SparseTiling, split: SplitResults, operands: SparseOperands) -> None:
    from rapt.kernels.hopper.sparse import kernel

    sparse_split.launch(kernel.launch, problem, tiling, split, operands)


FORWARD = Pipeline("hopper.sparse", RULES, _configure, sparse_split.lay_out, sparse_split.no_schedule, _launch)
