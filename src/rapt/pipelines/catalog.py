"""The attention pipelines, best first, and the choice among them."""

from collections.abc import Iterable
from functools import lru_cache

from rapt.pipelines.hopper import FORWARD as HOPPER_FORWARD
from rapt.pipelines.hopper_backward import BACKWARD as HOPPER_BACKWARD
from rapt.pipelines.pipeline import Pipeline, Rule, Selection
from rapt.pipelines.portable import FORWARD as PORTABLE_FORWARD
from rapt.pipelines.portable_backward import BACKWARD as PORTABLE_BACKWARD
from rapt.pipelines.reference import BACKWARD as TORCH_BACKWARD
from rapt.pipelines.reference import FORWARD as TORCH_FORWARD
from rapt.problem.errors import UnsupportedError
from rapt.problem.hardware import Hardware
from rapt.problem.spec import Problem
from rapt.workspace import measure

PIPELINES = (HOPPER_FORWARD, PORTABLE_FORWARD, TORCH_FORWARD)
BACKWARD_PIPELINES = (HOPPER_BACKWARD, PORTABLE_BACKWARD, TORCH_BACKWARD)


@lru_cache(maxsize=4096)
def select(problem: Problem, hardware: Hardware, forced: str | None = None) -> Selection:
    """The first pipeline that takes the problem; with `forced`, the first of the back end that it names or is in."""
    return _select(PIPELINES, _of_forced_backend(PIPELINES, forced), problem, hardware, forced)


@lru_cache(maxsize=4096)
def select_backward(problem: Problem, hardware: Hardware, forced: str | None = None) -> Selection:
    """Likewise for a backward pass."""
    candidates = _of_forced_backend(BACKWARD_PIPELINES, forced)
    return _select(BACKWARD_PIPELINES, candidates, problem, hardware, forced, "this call's backward pass")


def _select(
    pipelines: tuple[Pipeline, ...],
    candidates: tuple[Pipeline, ...],
    problem: Problem,
    hardware: Hardware,
    forced: str | None,
    task: str = "this call",
) -> Selection:
    chosen = None
    rejected: dict[str, str] = {}
    for pipeline in pipelines:
        rules = pipeline.rules + (pipeline.preferences if forced is None else ())
        broken = [rule for rule in rules if not rule.holds(problem, hardware)]
        if broken:
            rejected[pipeline.name] = _reasons(broken, problem, hardware)
            would_have_run = chosen is None and pipeline in candidates and all(rule.varies_by_step for rule in broken)
            if problem.invariant and would_have_run:
                raise UnsupportedError(
                    f"invariant=True ties this cache to {pipeline.name}, which {rejected[pipeline.name]}"
                )
        elif pipeline not in candidates:
            rejected[pipeline.name] = f"pipeline={forced!r} was asked for"
        elif chosen is not None:
            rejected[pipeline.name] = f"{chosen.name} is preferred"
        else:
            chosen = pipeline
    if chosen is None:
        reasons = "".join(f"\n  {pipeline.name}: {rejected[pipeline.name]}" for pipeline in candidates)
        subject = "no pipeline can" if forced is None else f"pipeline={forced!r} cannot"
        raise UnsupportedError(f"{subject} run {task} on {hardware.arch}:{reasons}")
    config = chosen.configure(problem, hardware)
    size = measure(lambda workspace: chosen.lay_out(problem, config, workspace))
    return Selection(problem, chosen, config, size, rejected)


def _of_forced_backend(pipelines: tuple[Pipeline, ...], forced: str | None) -> tuple[Pipeline, ...]:
    """A back end has one pipeline for each direction, so naming either forces both."""
    names = {name for pipeline in PIPELINES + BACKWARD_PIPELINES for name in (pipeline.name, pipeline.backend)}
    if forced is not None and forced not in names:
        raise ValueError(f"pipeline is {forced!r}; it must be None or one of {', '.join(sorted(names))}")
    return tuple(pipeline for pipeline in pipelines if forced is None or pipeline.backend == forced.partition(".")[0])


def _reasons(broken: Iterable[Rule], problem: Problem, hardware: Hardware) -> str:
    return "; ".join(rule.reason.format(problem=problem, hardware=hardware) for rule in broken)
