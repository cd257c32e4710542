"""The implementations of one operation, and the choice among them."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch

from rapt.dispatch import self_check
from rapt.dispatch.impl import Impl, Rule, Selection
from rapt.dispatch.self_check import MakeTrial
from rapt.dispatch.tables import Form, Key, pinned_tiles
from rapt.problem.errors import UnsupportedError
from rapt.problem.hardware import Hardware, device_hardware

BACKENDS = ("hopper", "portable", "torch")
Obstacles = Mapping[str, Rule]  # by name: what this process has learnt against an implementation


class Registry:
    """`pipeline=` is `forced` here.

    The name of one of these implementations gets that one, or the reason why it cannot run. The name of a back end,
    or of one of `forward`'s implementations, gets that back end's best: its most general, if none is preferred.
    A back end that has only a forward pass leaves the backward pass free.
    """

    def __init__(self, *impls: Impl, forward: "Registry | None" = None, make_trial: MakeTrial | None = None) -> None:
        """Best first. Within a back end, the most general comes last. `forward` marks a backward pass."""
        self.impls, self.make_trial = impls, make_trial
        self._known = impls if forward is None else forward.impls + impls
        self._task = "this call" if forward is None else "this call's backward pass"

    def choose(self, problem: Any, hardware: Hardware, forced: str | None, obstacles: Obstacles | None = None) -> Impl:
        """The first whose rules and preferences hold. It touches no device and reads no table."""
        obstacles = self_check.failures if obstacles is None else obstacles
        forced, candidates = self._candidates(forced)
        for impl in candidates:
            is_last_resort = forced is not None and impl is candidates[-1]
            preferences = () if is_last_resort else impl.preferences
            if impl.name not in obstacles and impl.takes(problem, hardware):
                if all(rule.holds(problem, hardware) for rule in preferences):
                    return impl
            if getattr(problem, "invariant", False):
                against = _against(impl, problem, hardware, forced, obstacles)
                if all(rule.varies_by_step for rule in against):
                    reasons = _explained(against, problem, hardware)
                    raise UnsupportedError(f"invariant=True ties this call to {impl.name}, which {reasons}")
        rejected = self.rejected(problem, hardware, forced, None, obstacles)
        reasons = "".join(f"\n  {impl.name}: {rejected[impl.name]}" for impl in candidates)
        subject = "no pipeline can" if forced is None else f"pipeline={forced!r} cannot"
        raise UnsupportedError(f"{subject} run {self._task} on {hardware.arch}:{reasons}")

    def select(
        self, problem: Any, hardware: Hardware, forced: str | None = None, obstacles: Obstacles | None = None
    ) -> Selection:
        return self.configure(self.choose(problem, hardware, forced, obstacles), problem, hardware)

    def select_to_run(self, problem: Any, device: torch.device, forced: str | None) -> Selection:
        """The implementation has checked itself, if it must."""
        hardware = device_hardware(device)
        select = partial(self.select, problem, hardware, forced)
        return self_check.vetted(select, self.make_trial, hardware, device, is_forced=bool(forced))

    def configure(self, impl: Impl, problem: Any, hardware: Hardware) -> Selection:
        """With a table's tile, if there is one."""
        tiles = tuned_tiles(self, hardware) if impl.tiles and problem.is_tunable else {}
        return impl.select(problem, hardware, tiles.get((impl.name, Form.of(problem))) if tiles else None)

    def rejected(
        self,
        problem: Any,
        hardware: Hardware,
        forced: str | None,
        chosen: Impl | None,
        obstacles: Obstacles | None = None,
    ) -> dict[str, str]:
        """Why each of the others was not taken."""
        obstacles = self_check.failures if obstacles is None else obstacles
        (forced, candidates), reasons = self._candidates(forced), {}
        for impl in self.impls:
            own = impl if impl in candidates else impl._replace(preferences=())
            if impl is not chosen:
                outranked = f"{chosen.name} is preferred" if chosen and own is impl else None
                against = _explained(_against(own, problem, hardware, forced, obstacles), problem, hardware)
                reasons[impl.name] = against or outranked or f"pipeline={forced!r} was asked for"
        return reasons

    def _candidates(self, forced: str | None) -> tuple[str | None, Sequence[Impl]]:
        if forced is None:
            return None, self.impls
        if named := [impl for impl in self.impls if impl.name == forced]:
            return forced, named
        names = {name for impl in self._known for name in (impl.name, impl.backend)}
        if forced not in names:
            error = UnsupportedError if forced in BACKENDS else ValueError
            raise error(f"pipeline is {forced!r}; for this call it must be None or one of {', '.join(sorted(names))}")
        own = [impl for impl in self.impls if impl.backend == forced.partition(".")[0]]
        return (forced, own) if own else (None, self.impls)


@cache
def tuned_tiles(registry: Registry, hardware: Hardware) -> dict[Key, Any]:
    """Read once, so that a table that is written anew changes no running program."""
    return pinned_tiles(registry.impls, hardware)


def _against(impl: Impl, problem: Any, hardware: Hardware, forced: str | None, obstacles: Obstacles) -> list[Rule]:
    broken = list(impl.broken_rules(problem, hardware)) or ([obstacles[impl.name]] if impl.name in obstacles else [])
    # Of a forced pipeline that cannot run, the caller needs to hear only what stops it.
    preferences = impl.preferences if forced is None or not broken else ()
    return broken + [rule for rule in preferences if not rule.holds(problem, hardware)]


def _explained(rules: Sequence[Rule], problem: Any, hardware: Hardware) -> str:
    return "; ".join(rule.explain(problem, hardware) for rule in rules)
