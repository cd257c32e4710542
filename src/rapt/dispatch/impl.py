"""What a pipeline is: a name, rules that say why it cannot take a problem, and how it runs one.

The problem and the operands are of whatever kind its catalog serves: for attention, `Problem` and `Operands`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from rapt.problem.hardware import Hardware
from rapt.problem.spec import Lengths
from rapt.runtime.workspace import Workspace


class Rule(NamedTuple):
    holds: Callable[[Any, Hardware], bool]
    reason: str  # shown when the rule does not hold; formatted with `problem` and `hardware`
    # The outcome can change from step to step over one cache, so an invariant call may not fall back on it.
    varies_by_step: bool = False

    def explain(self, problem: Any, hardware: Hardware) -> str:
        return self.reason.format(problem=problem, hardware=hardware)


class Tiles(NamedTuple):
    """What `rapt tune` searches and a table pins. A *tile* is a NamedTuple of integers.

    Tiles follow a call's form and never its batch or lengths, so that a server's steps share one compiled kernel.
    """

    # All that fit, the default first.
    choices: Callable[[Any, Hardware], list[Any]]
    configure: Callable[[Any, Hardware, Any], Any]


class Pipeline(NamedTuple):
    """`configure` makes the config and `lay_out` the scratch; both are opaque to all but the same pipeline.

    Only the self-check looks inside: it copies a Hopper forward config's `tiling` and `tuning`.
    """

    name: str
    rules: tuple[Rule, ...]
    configure: Callable[[Any, Hardware], Any]
    lay_out: Callable[[Any, Any, Workspace], Any]
    schedule: Callable[[Any, Any, Any, Lengths], None]
    launch: Callable[[Any, Any, Any, Any], None]
    # Like rules, but they only steer the choice: a caller may force the pipeline, or its back end, past them.
    preferences: tuple[Rule, ...] = ()
    tiles: Tiles | None = None  # None if there is nothing to tune

    @property
    def backend(self) -> str:
        return self.name.partition(".")[0]


class Selection(NamedTuple):
    """A problem's pipeline, with all that follows from the choice."""

    problem: Any
    pipeline: Pipeline
    config: Any
    workspace_bytes: int
    rejected: dict[str, str]

    def carve(self, workspace: Workspace) -> Any:
        return self.pipeline.lay_out(self.problem, self.config, workspace)

    def schedule(self, scratch: Any, lengths: Lengths) -> None:
        self.pipeline.schedule(self.problem, self.config, scratch, lengths)

    def launch(self, scratch: Any, operands: Any) -> None:
        self.pipeline.launch(self.problem, self.config, scratch, operands)
