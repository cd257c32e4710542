"""The state of many sequences in the layers of one model."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import torch

from rapt.dsv4.block_manager import Advance, Books
from rapt.dsv4.config import Config, check_config, check_layer_index
from rapt.dsv4.state import LayerState, allocate, geometry, pool_rows
from rapt.dsv4.step import Room, Step, staged
from rapt.dsv4.stored import check_version, versioned
from rapt.problem.arithmetic import ceil_div
from rapt.problem.dsv4.formats import FORMATS, LAYER_FORMAT, ROPE_DIM
from rapt.problem.scalars import check_choice, integer, wrong_type
from rapt.problem.spec import MAX_ROWS
from rapt.problem.tensors import COMPUTE_DTYPES
from rapt.runtime.launch import captures

BLOCK_TOKENS = 256


class Cache:
    """Each sequence has a slot of rings for its latest tokens, and blocks of a shared pool for its compressed entries.

    The books are kept on the host, and nothing is read from the device. A call that raises changes nothing. Use a cache
    from one thread, and order the work of its steps and layers as if on one stream.

    Args:
        config: The model's sizes.
        max_sequences: How many sequences it holds at once.
        max_length: The most tokens in one sequence, drafts included.
        blocks: The size of the pool, in blocks of `block_tokens` tokens. By default it never fills up.
        max_drafts: How far a sequence can be rolled back from the greatest length that it has had.
        layers: The indices of the layers that it serves; all by default.
        dtype: That of the layers' activations.
        device: That of the layers.
        kv_format: "dsv4" keeps the rows in that FP8 format, and the indexer's keys in e4m3 with a scale each.
    """

    def __init__(
        self,
        config: Config,
        *,
        max_sequences: int,
        max_length: int,
        blocks: int | None = None,
        max_drafts: int = 0,
        layers: Iterable[int] | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        kv_format: str | None = None,
    ) -> None:
        self._config = check_config(config)
        slots = integer("max_sequences", max_sequences, least=1)
        max_drafts = integer("max_drafts", max_drafts, least=0)
        max_length = integer("max_length", max_length, least=1)
        if max_length > (most := min(config.max_position_embeddings, MAX_ROWS)):
            raise ValueError(f"max_length is {max_length}; it must be at most {most}, the model's positions")
        self._dtype = torch.get_default_dtype() if dtype is None else dtype
        if self._dtype not in COMPUTE_DTYPES:
            raise TypeError(f"dtype is {self._dtype!r}; it must be {' or '.join(map(str, COMPUTE_DTYPES))}")
        self._kinds, self._kv_format = _kinds_of(layers, config), _check_format(kv_format, config)

        block_tokens = math.lcm(BLOCK_TOKENS, config.csa_ratio, config.hca_ratio)
        width = ceil_div(max_length, block_tokens)
        blocks = slots * width if blocks is None else integer("blocks", blocks, least=1)
        self._geometries = {kind: geometry(config, kind, block_tokens, max_drafts) for kind in self._kinds.values()}
        self._check_rows(slots, blocks)
        self._books = Books(slots, blocks, block_tokens, max_length, max_drafts)
        # Inference tensors could not be written outside that mode.
        with torch.inference_mode(False):
            self._table = torch.full((slots, width), -1, dtype=torch.int32, device=device)
        self._states = {layer: self._allocate(layer, blocks) for layer in self._kinds}

    def __getstate__(self) -> dict[str, Any]:
        books = self._books
        return versioned(
            config=asdict(self._config),
            sizes={
                "max_sequences": books.slots,
                "max_length": books.max_length,
                "blocks": books.blocks,
                "max_drafts": books.max_drafts,
            },
            dtype=self._dtype,
            kv_format=self._kv_format,
            books=books.stored(),
            table=self._table,
            layers={layer: state.whole_tensors() for layer, state in self._states.items()},
        )

    def __setstate__(self, stored: dict[str, Any]) -> None:
        check_version(stored)
        layers, table = stored["layers"], stored["table"]
        dtype = stored.get("dtype", next(iter(layers.values()))[0].dtype)
        storage = {"dtype": dtype, "device": table.device, "kv_format": stored.get("kv_format")}
        Cache.__init__(self, Config(**stored["config"]), **stored["sizes"], layers=layers, **storage)
        self._books.restore(stored["books"])
        self._table.copy_(table)
        for layer, state in self._states.items():
            for target, source in zip(state.whole_tensors(), layers[layer], strict=True):
                target.copy_(source.view(target.dtype))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        """`__setstate__` copies the tensors, so a second copy would only take memory."""
        return copy.copy(self)

    @property
    def block_tokens(self) -> int:
        """The tokens that a block covers."""
        return self._books.block_tokens

    @property
    def free_blocks(self) -> int:
        return len(self._books.free_blocks)

    def add(self) -> int:
        """Starts an empty sequence and returns its number, which is never used again."""
        return self._books.add()

    def release(self, sequence: int) -> None:
        """Frees the sequence's slot and blocks."""
        self._books.release(sequence)

    def length(self, sequence: int) -> int:
        return self._books.find(sequence).length

    def rollback(self, sequence: int, tokens: int) -> None:
        """Forgets the sequence's last tokens. It takes no work on the device."""
        self._books.rollback(sequence, tokens)

    def step(self, new_tokens: Mapping[int, int], *, drafts: int = 0, into: Step | None = None) -> Step:
        """Makes room for new tokens and counts them. Every layer must then run the step.

        Args:
            new_tokens: How many each sequence gets, in the order in which they are packed in the layers' input.
            drafts: How many of a sequence's new tokens may be rolled back afterwards. More than max_drafts is then
                refused here, while the step can still be changed.
            into: A reserved step to fill in place and return.
        """
        self._refuse_capture("step")
        advance = self._books.check(new_tokens, drafts)
        if into is None:
            counts = advance.counts
            step = Step(self, Room(len(counts), sum(counts), max(counts, default=0), advance.longest), reserved=False)
        elif not isinstance(into, Step):
            raise wrong_type("into", into, "a step from reserve_step")
        elif into._cache is not self or not into._reserved:
            raise ValueError("into is another cache's step, or not a reserved one; it must come from reserve_step")
        else:
            step = into
            step._check_fits(advance)
        self._books.check_not_missed(advance, step._captured)
        return self._begin(step, advance)

    def reserve_step(self, sequences: int, tokens_each: int = 1, *, max_length: int | None = None) -> Step:
        """A step of fixed shapes and addresses, for a CUDA graph. It is all padding until `step(into=...)` fills it.

        Args:
            sequences: The most sequences that it takes.
            tokens_each: The most new tokens of each. The layers' input has sequences * tokens_each rows.
            max_length: The most tokens in each; the cache's by default. A lower bound saves scratch and launches.
        """
        self._refuse_capture("reserve_step")
        sequences, each = integer("sequences", sequences, least=1), integer("tokens_each", tokens_each, least=1)
        length = self._books.max_length if max_length is None else integer("max_length", max_length, least=1)
        if length > self._books.max_length:
            raise ValueError(f"max_length is {length}; it must be at most the cache's, {self._books.max_length}")
        step = Step(self, Room(sequences, sequences * each, each, length), reserved=True)
        return self._begin(step, self._books.check({}, 0))

    def _begin(self, step: Step, advance: Advance) -> Step:
        """The books come last. Until then the device only gains table entries that lie past every sequence's end."""
        if advance.grants:
            flat = [number for record, column, block in advance.grants for number in (record.slot, column, block)]
            device = self._table.device
            slot, column, block = staged(flat, device).to(device, non_blocking=True).view(-1, 3).unbind(1)
            self._table[slot, column] = block
        step._fill(advance)
        # A graph's replay tells the host nothing.
        step._ticket = self._books.enter(advance, self._states.keys() - step._captured, step._reserved)
        return step

    def _grow(self, blocks: int) -> None:
        """Moves to a new pool that is at least as large. No step or graph from before may be used again."""
        self._check_rows(self._books.slots, blocks)
        for layer, old in self._states.items():
            new = self._allocate(layer, blocks)
            for target, source in zip(new.tensors(), old.tensors(), strict=True):
                target[: len(source)] = source
            self._states[layer] = new
        self._books.free_blocks[:0] = reversed(range(self._books.blocks, blocks))
        self._books.blocks = blocks

    def _allocate(self, layer: int, blocks: int) -> LayerState:
        kind, storage = self._kinds[layer], (self._dtype, self._kv_format, self._table.device)
        with torch.inference_mode(False):
            return allocate(self._config, kind, self._geometries[kind], self._books.slots, blocks, *storage)

    def _check_rows(self, slots: int, blocks: int) -> None:
        if (rows := max(pool_rows(shape, slots, blocks) for shape in self._geometries.values())) > MAX_ROWS:
            raise ValueError(
                f"max_sequences={slots} and blocks={blocks} make {rows} rows a layer; they must make at most {MAX_ROWS}"
            )

    def _refuse_capture(self, name: str) -> None:
        if captures(self._table.device):
            raise ValueError(
                f"Cache.{name} keeps books on the host, so a graph cannot capture it; "
                "capture the layers alone, and call step(into=...) before each replay"
            )


def _check_format(kv_format: str | None, config: Config) -> str | None:
    if kv_format is not None:
        check_choice("kv_format", kv_format, (LAYER_FORMAT,))
        if (dims := (config.head_dim, config.qk_rope_head_dim)) != (needed := (FORMATS[kv_format].dim, ROPE_DIM)):
            raise ValueError(
                f"head_dim and qk_rope_head_dim are {dims}; with kv_format={kv_format!r} they must be {needed}"
            )
    return kv_format


def _kinds_of(layers: Iterable[int] | None, config: Config) -> dict[int, str]:
    if layers is None:
        return dict(enumerate(config.layer_kinds))
    if not isinstance(layers, Iterable):
        raise wrong_type("layers", layers, "some layer indices, or None for all")
    indices = [check_layer_index("an entry of layers", layer, config) for layer in layers]
    if not indices:
        raise ValueError("layers is empty; it must have some layer indices, or be None for all")
    return {index: config.layer_kinds[index] for index in indices}
