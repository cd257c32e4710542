"""An implementation, which users know as a pipeline: what it takes, and how it runs that.

The problem and the operands are of whatever kind its registry serves: for attention, `Problem` and `Operands`.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from rapt.problem.features import Feature
from rapt.problem.hardware import Hardware
from rapt.runtime.workspace import Workspace


class Rule(NamedTuple):
    holds: Callable[[Any, Hardware], bool]
    reason: str  # shown when the rule does not hold; formatted with `problem` and `hardware`
    # The outcome can change from step to step over one cache, so an invariant call may not fall back on it.
    varies_by_step: bool = False

    @classmethod
    def refusal(cls, reason: str, varies_by_step: bool = False) -> "Rule":
        """One that never holds, and whose reason is shown as it is."""
        return cls(lambda *_: False, reason.replace("{", "{{").replace("}", "}}"), varies_by_step)

    def explain(self, problem: Any, hardware: Hardware) -> str:
        return self.reason.format(problem=problem, hardware=hardware)


class Tiles(NamedTuple):
    """What `rapt tune` searches and a table pins. A *tile* is a NamedTuple of integers.

    Tiles follow a call's form and never its batch or lengths, so that a server's steps share one compiled kernel.
    """

    # All that fit, the default first.
    choices: Callable[[Any, Hardware], list[Any]]
    configure: Callable[[Any, Hardware, Any], Any]


def _nothing(*_: Any) -> None:
    return None


class Impl(NamedTuple):
    """`configure` makes the config and `lay_out` the scratch; both are opaque to all but the same implementation.

    Only the self-check looks inside: it copies a Hopper forward config's `tiling` and `tuning`.
    """

    name: str  # starts with its back end
    launch: Callable[[Any, Any, Any, Any], None]  # of problem, config, scratch and operands
    features: Collection[Feature] = ()  # it refuses all others
    rules: tuple[Rule, ...] = ()
    # Like rules, but they only steer the choice: a caller may force the pipeline, or its back end, past them.
    preferences: tuple[Rule, ...] = ()
    configure: Callable[[Any, Hardware], Any] = _nothing
    lay_out: Callable[[Any, Any, Workspace], Any] = _nothing
    # Fills the scratch from the operands' lengths and page table. A plan does this once for many launches.
    schedule: Callable[[Any, Any, Any, Any], None] | None = None
    # The scratch of smaller calls, where that is more: a workspace that is sized for one call must serve them too.
    smaller_bytes: Callable[[Any, Any], int] = lambda problem, config: 0
    tiles: Tiles | None = None  # None if there is nothing to tune

    @property
    def backend(self) -> str:
        return self.name.partition(".")[0]

    def broken_rules(self, problem: Any, hardware: Hardware) -> Iterator[Rule]:
        yield from (rule for rule in self.rules if not rule.holds(problem, hardware))
        for feature in getattr(problem, "features", ()):
            if feature not in self.features:
                yield Rule.refusal(f"takes no {feature.value}")

    def takes(self, problem: Any, hardware: Hardware) -> bool:
        return next(self.broken_rules(problem, hardware), None) is None

    def select(self, problem: Any, hardware: Hardware, tile: Any = None) -> "Selection":
        """With one of the tiles on offer, or by default."""
        if tile and self.tiles:
            return Selection(problem, self, self.tiles.configure(problem, hardware, tile))
        return Selection(problem, self, self.configure(problem, hardware))


class Selection(NamedTuple):
    problem: Any
    impl: Impl
    config: Any

    @property
    def workspace_bytes(self) -> int:
        """What a caller's workspace must have."""
        return max(self.measure().size, self.impl.smaller_bytes(self.problem, self.config))

    def measure(self) -> Workspace:
        self.carve(sizing := Workspace())
        return sizing

    def carve(self, workspace: Workspace) -> Any:
        return self.impl.lay_out(self.problem, self.config, workspace)

    def schedule(self, scratch: Any, operands: Any) -> None:
        if self.impl.schedule is not None:
            self.impl.schedule(self.problem, self.config, scratch, operands)

    def launch(self, scratch: Any, operands: Any) -> None:
        self.impl.launch(self.problem, self.config, scratch, operands)
