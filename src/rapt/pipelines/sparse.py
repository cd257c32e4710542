"""The pipelines of `sparse_attention`, best first."""

from functools import lru_cache

from rapt.pipelines import sparse_hopper, sparse_portable
from rapt.pipelines.pipeline import Pipeline, Selection
from rapt.pipelines.reference import FORWARD as TORCH_FORWARD
from rapt.pipelines.selection import select_among
from rapt.problem.hardware import Hardware
from rapt.problem.sparse import SparseProblem
from rapt.reference.sparse import attend_sparse, differentiate_sparse

_TORCH = TORCH_FORWARD._replace(
    name="torch.sparse", launch=lambda problem, config, scratch, operands: attend_sparse(problem, operands)
)
_TORCH_BACKWARD = TORCH_FORWARD._replace(
    name="torch.sparse_backward",
    launch=lambda problem, config, scratch, operands: differentiate_sparse(problem, operands),
)

PIPELINES: tuple[Pipeline, ...] = (sparse_hopper.FORWARD, sparse_portable.FORWARD, _TORCH)
BACKWARD_PIPELINES: tuple[Pipeline, ...] = (sparse_portable.BACKWARD, _TORCH_BACKWARD)


@lru_cache(maxsize=4096)
def select_sparse(problem: SparseProblem, hardware: Hardware, forced: str | None) -> Selection:
    return select_among(PIPELINES, problem, hardware, forced, known=PIPELINES + BACKWARD_PIPELINES)


@lru_cache(maxsize=4096)
def select_sparse_backward(problem: SparseProblem, hardware: Hardware, forced: str | None) -> Selection:
    """Hopper has no backward kernel of its own for this call, so forcing it leaves the backward pass free."""
    if forced is not None and forced.partition(".")[0] == "hopper":
        forced = None
    known = PIPELINES + BACKWARD_PIPELINES
    return select_among(BACKWARD_PIPELINES, problem, hardware, forced, known=known, task="this call's backward pass")
