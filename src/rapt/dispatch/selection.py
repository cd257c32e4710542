"""The choice among pipelines, for any kind of problem."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from rapt.dispatch.impl import Pipeline, Rule, Selection
from rapt.problem.errors import UnsupportedError
from rapt.problem.hardware import Hardware
from rapt.runtime.workspace import measure

BACKENDS = ("hopper", "portable", "torch")


class Obstacle(NamedTuple):
    """Like a rule that never holds, for what was learnt of a pipeline in this process."""

    pipeline: str
    reason: str
    varies_by_step: bool = False

    def as_rule(self) -> Rule:
        return Rule(lambda *_: False, self.reason.replace("{", "{{").replace("}", "}}"), self.varies_by_step)


def select_among(
    pipelines: Sequence[Pipeline],
    problem: Any,
    hardware: Hardware,
    forced: str | None,
    *,
    known: Sequence[Pipeline] | None = None,
    task: str = "this call",
    invariant: bool = False,
    obstacles: Iterable[Obstacle] = (),
    configure: Callable[[Pipeline, Any, Hardware], Any] | None = None,
) -> Selection:
    """The first pipeline whose rules and preferences hold.

    Args:
        pipelines: Best first. Within a back end, the most general comes last.
        problem: Whatever the pipelines' functions take.
        forced: The name of one of `pipelines` gets that one, or the reason why it cannot run. The name of a back end,
            or of another of `known`, gets that back end's best: its most general, if none is preferred.
        known: The pipelines, of both passes, whose names `forced` may use. By default, `pipelines`.
        task: What errors call the work.
        invariant: Refuse to pass over a pipeline for a rule that `varies_by_step`.
        obstacles: They count against pipelines whose rules all hold.
        configure: Makes the chosen pipeline's config, in place of its own function.
    """
    candidates = _candidates(pipelines, forced, pipelines if known is None else known, task)
    broken = {pipeline.name: _broken(pipeline.rules, problem, hardware) for pipeline in pipelines}
    for obstacle in obstacles:
        if broken.get(obstacle.pipeline) == []:
            broken[obstacle.pipeline] = [obstacle.as_rule()]
    unmet = {pipeline.name: _broken(pipeline.preferences, problem, hardware) for pipeline in candidates}
    able = [pipeline for pipeline in candidates if not broken[pipeline.name]]
    chosen = next((pipeline for pipeline in able if not unmet[pipeline.name]), None)
    if chosen is None and forced is not None and not broken[candidates[-1].name]:
        chosen = candidates[-1]

    rejected: dict[str, str] = {}
    outranked = False
    for pipeline in pipelines:
        name = pipeline.name
        # Of a forced pipeline that cannot run, the caller needs to hear only what stops it.
        against = broken[name] + (unmet.get(name, []) if forced is None or not broken[name] else [])
        if pipeline is chosen:
            outranked = True
        elif against:
            rejected[name] = "; ".join(rule.explain(problem, hardware) for rule in against)
            if invariant and name in unmet and not outranked and all(rule.varies_by_step for rule in against):
                raise UnsupportedError(f"invariant=True ties this cache to {name}, which {rejected[name]}")
        elif chosen is not None and name in unmet:
            rejected[name] = f"{chosen.name} is preferred"
        else:
            rejected[name] = f"pipeline={forced!r} was asked for"
    if chosen is None:
        reasons = "".join(f"\n  {pipeline.name}: {rejected[pipeline.name]}" for pipeline in candidates)
        subject = "no pipeline can" if forced is None else f"pipeline={forced!r} cannot"
        raise UnsupportedError(f"{subject} run {task} on {hardware.arch}:{reasons}")
    config = chosen.configure(problem, hardware) if configure is None else configure(chosen, problem, hardware)
    return configured(chosen, problem, config, rejected)


def configured(pipeline: Pipeline, problem: Any, config: Any, rejected: dict[str, str]) -> Selection:
    size = measure(lambda workspace: pipeline.lay_out(problem, config, workspace))
    return Selection(problem, pipeline, config, size, rejected)


def _candidates(
    pipelines: Sequence[Pipeline], forced: str | None, known: Sequence[Pipeline], task: str
) -> list[Pipeline]:
    if forced is None:
        return list(pipelines)
    if named := [pipeline for pipeline in pipelines if pipeline.name == forced]:
        return named
    names = {name for pipeline in known for name in (pipeline.name, pipeline.backend)}
    if forced not in names:
        error = UnsupportedError if forced in BACKENDS else ValueError
        raise error(f"pipeline is {forced!r}; it must be None or one of {', '.join(sorted(names))}")
    backend = forced.partition(".")[0]
    if own := [pipeline for pipeline in pipelines if pipeline.backend == backend]:
        return own
    raise UnsupportedError(f"pipeline={forced!r} cannot run {task}: the {backend} back end has no pipeline for it")


def _broken(rules: Iterable[Rule], problem: Any, hardware: Hardware) -> list[Rule]:
    return [rule for rule in rules if not rule.holds(problem, hardware)]
