"""The small kernels that write in place, each against itself without the idea that should make it quick."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch

from rapt import dsv4
from rapt.bench.accuracy import Verdict
from rapt.bench.cases import Task
from rapt.bench.contenders import Contender
from rapt.bench.workload import Check, Draw, Peers, Workload
from rapt.dispatch.registry import Registry
from rapt.kernels.portable.dsv4.config import SMALL_TILE
from rapt.ops import registries
from rapt.problem.arithmetic import next_power_of_2
from rapt.problem.dsv4.describe import describe_state_update, describe_translate, describe_window_write
from rapt.problem.hardware import device_hardware

Arguments = dict[str, Any]


class _InPlace(Workload):
    """Its inputs are the public call's keyword arguments. Each contender writes to copies of its own."""

    function: ClassVar[Callable[..., None]]
    registry: ClassVar[Registry]
    written: ClassVar[tuple[str, ...]]
    plain_name: ClassVar[str]

    @abstractmethod
    def _call_plain(self, **arguments: Any) -> None:
        """Needs Triton."""

    def make_check(self, inputs: Arguments) -> Check:
        expected = self.rapt(inputs, "torch").run()

        def check(found: tuple[torch.Tensor, ...]) -> Verdict:
            wrong = [name for name, a, b in zip(self.written, found, expected, strict=True) if not a.equal(b)]
            return Verdict(None, f"{wrong[0]} differs from the reference's" if wrong else None)

        return check

    def rapt(self, inputs: Arguments, pipeline: str | None) -> Contender:
        chosen = self.registry.choose(None, device_hardware(inputs[self.written[0]].device), pipeline)
        return self._contender(inputs | {"pipeline": pipeline}, type(self).function)._replace(pipeline=chosen.name)

    def peers(self) -> Peers:
        return {self.plain_name: partial(self._contender, call=self._call_plain)}

    def _contender(self, inputs: Arguments, call: Callable[..., None]) -> Contender:
        outputs = {name: inputs[name].clone() for name in self.written}

        def run() -> tuple[torch.Tensor, ...]:
            call(**inputs | outputs)
            return tuple(outputs.values())

        return Contender(run)


@dataclass(frozen=True)
class Translation(_InPlace):
    """Each token is its own request's, and has all its picks."""

    tokens: int
    topk: int
    entries: int = 16384
    capacity: int = 64
    window: int = 128

    task = Task.TRANSLATION
    function = staticmethod(dsv4.csa_translate_pack)
    registry = registries.TRANSLATE
    written = ("kv_indices_csa",)
    plain_name = "64-slot-tiles"

    def describe(self) -> str:
        return f"{self.tokens} tokens, top {self.topk} of {self.entries} entries"

    def bytes_moved(self) -> int:
        return 4 * self.tokens * (2 * self.topk + min(self.topk, self.entries // self.capacity))

    def make_inputs(self, draw: Draw) -> Arguments:
        listed = self.topk + self.window
        return {
            "topk_local": draw.integers(self.entries, self.tokens, self.topk).sort().values,
            "block_tables": draw.permutation(self.tokens * self.entries // self.capacity).view(self.tokens, -1),
            "positions": self.window + draw.arange(self.tokens),
            "kv_indptr_csa": draw.arange(self.tokens + 1) * listed,
            "batch_id_per_token": draw.arange(self.tokens),
            "skip_prefix_len_per_token": None,
            "kv_indices_csa": draw.integers(self.window, self.tokens * listed),
            "swa_pages": self.tokens * self.window,
            "csa_block_capacity": self.capacity,
            "window_size": self.window,
        }

    def _call_plain(self, **arguments: Any) -> None:
        from rapt.kernels.portable.dsv4.translate import translate

        translate(describe_translate(**arguments), min(SMALL_TILE, next_power_of_2(self.topk)))


@dataclass(frozen=True)
class WindowWrite(_InPlace):
    sequences: int
    new_tokens: int  # of each
    ring: int = 131  # the window and three drafts
    dim: int = 512
    dtype: torch.dtype = torch.bfloat16

    task = Task.RING_WRITE
    function = staticmethod(dsv4.swa_write)
    registry = registries.WRITE_WINDOW
    written = ("swa_kv",)
    plain_name = "run-time-strides"

    def describe(self) -> str:
        return f"{self.sequences}x{self.new_tokens} tokens to rings of {self.ring} rows, dim {self.dim}"

    def bytes_moved(self) -> int:
        return 2 * self.sequences * min(self.new_tokens, self.ring) * self.dim * self.dtype.itemsize

    def make_inputs(self, draw: Draw) -> Arguments:
        return {
            "kv": draw.normal(self.sequences * self.new_tokens, self.dim, dtype=self.dtype),
            "positions": _positions(draw, self.sequences, self.new_tokens),
            "cu_seqlens_q": draw.arange(self.sequences + 1) * self.new_tokens,
            "state_slot_per_seq": draw.permutation(self.sequences),
            "swa_kv": draw.normal(self.sequences, self.ring, self.dim, dtype=self.dtype),
            "cache_size": self.ring,
            "write_per_batch": min(self.new_tokens, self.ring),
        }

    def _call_plain(self, **arguments: Any) -> None:
        from rapt.kernels.portable.dsv4.rings import write_window

        write_window(describe_window_write(**arguments), constants=False)


@dataclass(frozen=True)
class StateUpdate(_InPlace):
    sequences: int
    new_tokens: int  # of each; at most a ring's rows
    ratio: int
    overlap: bool
    drafts: int = 3
    dim: int = 512
    dtype: torch.dtype = torch.bfloat16

    task = Task.RING_WRITE
    function = staticmethod(dsv4.update_compressor_states)
    registry = registries.UPDATE_STATES
    written = ("kv_state", "score_state")
    plain_name = "run-time-strides"

    @property
    def _ring(self) -> tuple[int, int]:
        return (1 + self.overlap) * self.ratio + self.drafts, (1 + self.overlap) * self.dim

    def describe(self) -> str:
        rows, width = self._ring
        return f"{self.sequences}x{self.new_tokens} tokens to rings of {rows} rows, width {width}, ratio {self.ratio}"

    def bytes_moved(self) -> int:
        return 2 * self.sequences * self.new_tokens * self._ring[1] * (self.dtype.itemsize + 4)

    def make_inputs(self, draw: Draw) -> Arguments:
        token, width = draw.arange(self.sequences * self.new_tokens), self._ring[1]
        # Halves of one projection's output, as in a layer.
        kv, score = draw.normal(len(token), 2 * width, dtype=self.dtype).chunk(2, 1)
        plan = token, token // self.new_tokens, _positions(draw, self.sequences, self.new_tokens), token * 0
        return {
            "kv": kv,
            "score": score,
            "ape": draw.normal(self.ratio, width, dtype=self.dtype),
            "kv_state": draw.normal(self.sequences, *self._ring, dtype=torch.float32),
            "score_state": draw.normal(self.sequences, *self._ring, dtype=torch.float32),
            "write_plan": torch.stack(plan, 1),
            "state_slot_mapping": draw.permutation(self.sequences),
            "ratio": self.ratio,
            "overlap": self.overlap,
        }

    def _call_plain(self, **arguments: Any) -> None:
        from rapt.kernels.portable.dsv4.rings import update_states

        update_states(describe_state_update(**arguments), constants=False)


def _positions(draw: Draw, sequences: int, new_tokens: int) -> torch.Tensor:
    return (draw.integers(1 << 16, sequences, 1) + draw.arange(new_tokens)).flatten()
