"""A whole layer's decode step, projections included, on a cache that is filled with random state."""

import copy
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt import dsv4
from rapt.bench.accuracy import RowReference
from rapt.bench.cases import Task
from rapt.bench.contenders import Contender
from rapt.bench.peers.transformers_layer import Memory, decode_step
from rapt.bench.workload import Check, Draw, Peers, Workload
from rapt.dsv4.state import LayerState
from rapt.ops.indexer import indexer_scores
from rapt.problem.dsv4.records import Listing
from rapt.reference.dsv4.rotary import rotate


class LayerInputs(NamedTuple):
    layer: Any
    x: Tensor
    step: dsv4.Step  # of one token each, so it may be run again and again

    @property
    def state(self) -> LayerState:
        return self.step._cache._states[0]

    @property
    def listing(self) -> Listing:
        return self.step._listings[self.layer.kind]

    @torch.no_grad()
    def run(self, pipeline: str | None) -> Tensor:
        return self.layer(self.x, self.step, pipeline=pipeline)


@dataclass(frozen=True)
class LayerStep(Workload):
    kind: str
    sequences: int
    context: int  # a multiple of 128
    spare_length: int = 0  # that the step has room for, as in a graph that was captured for longer sequences
    sizes: tuple[tuple[str, int], ...] = ()  # where the config differs from the Flash model's
    dtype: torch.dtype = torch.bfloat16

    task = Task.LAYER_STEP

    @property
    def _config(self) -> dsv4.Config:
        return layer_config(self.kind, dict(self.sizes))

    @property
    def _position(self) -> int:
        """The first of the context's last group. Like most steps, this one completes no entry."""
        return self.context - self._config.hca_ratio

    def describe(self) -> str:
        room = f" with room for {self.context + self.spare_length}" if self.spare_length else ""
        return f"{self.kind} layer, {self.sequences}x1 tokens at position {self._position}{room}"

    def _counts(self) -> tuple[int, int, int]:
        """The layer's parameters, and the rows and the indexer's keys that a token reads."""
        config = self._config
        keys = self._position // config.csa_ratio if self.kind == "csa" else 0
        entries = self._position // config.hca_ratio if self.kind == "hca" else min(keys, config.index_topk)
        return parameter_count(config), config.sliding_window + entries, keys

    def flops(self) -> int:
        config, (parameters, rows, keys) = self._config, self._counts()
        attention = 2 * rows * config.num_attention_heads * config.head_dim
        return 2 * self.sequences * (parameters + attention + keys * config.index_n_heads * config.index_head_dim)

    def bytes_moved(self) -> int:
        config, (parameters, rows, keys) = self._config, self._counts()
        cached = rows * config.head_dim + keys * config.index_head_dim
        return (parameters + self.sequences * (cached + 2 * config.hidden_size)) * self.dtype.itemsize

    @torch.no_grad()
    def make_inputs(self, draw: Draw) -> LayerInputs:
        layer = random_layer(self._config, draw, self.dtype)
        x = draw.normal(self.sequences, self._config.hidden_size, dtype=self.dtype)
        inputs = LayerInputs(layer, x, self._step(x))
        for tensor in inputs.state.tensors():
            draw.fill(tensor)
        if inputs.listing.selects:
            _make_close_calls_alike(inputs, self._position)
        return inputs

    def _step(self, x: Tensor) -> dsv4.Step:
        """The books alone are advanced to the position, since a real prefill would take minutes."""
        cache = dsv4.Cache(
            self._config,
            max_sequences=self.sequences,
            max_length=self.context + self.spare_length,
            dtype=x.dtype,
            device=x.device,
        )
        random.Random(0).shuffle(cache._books.free_blocks)
        sequences = [cache.add() for _ in range(self.sequences)]
        for record in map(cache._books.find, sequences):
            record.length = record.reached = self._position
        return cache.step(dict.fromkeys(sequences, 1), into=cache.reserve_step(self.sequences))

    def make_check(self, inputs: LayerInputs) -> Check:
        """Against the torch back end in fp32, the widest that the layer takes."""
        x = inputs.x.float()
        wide = LayerInputs(copy.deepcopy(inputs.layer).float(), x, self._step(x))
        for target, source in zip(wide.state.tensors(), inputs.state.tensors(), strict=True):
            target.copy_(source)
        return RowReference(range(self.sequences), wide.run("torch").double(), inputs.run("torch")).check_rows

    def rapt(self, inputs: LayerInputs, pipeline: str | None) -> Contender:
        return Contender(lambda: inputs.run(pipeline))

    def peers(self) -> Peers:
        return {"transformers": self._transformers}

    def _transformers(self, inputs: LayerInputs) -> Contender:
        ring, listing = inputs.state.ring, inputs.listing
        slots, shape = listing.sequences.slots, listing.geometry
        earlier = torch.arange(self._position - shape.window + 1, self._position, device=ring.device)
        entries = [each.pool.flatten(0, 1)[_entry_rows(listing, self._position)] for each in inputs.state.compressors]
        memory = Memory(self._position, ring[slots[:, None], earlier % shape.ring], entries)
        return Contender(decode_step(inputs.layer, inputs.x, memory))


def layer_config(kind: str, sizes: dict[str, Any]) -> dsv4.Config:
    return dsv4.Config(layer_kinds=[kind], **sizes)


def parameter_count(config: dsv4.Config) -> int:
    return sum(weight.numel() for weight in dsv4.Attention(config, 0, device="meta").parameters())


@torch.no_grad()
def random_layer(config: dsv4.Config, draw: Draw, dtype: torch.dtype) -> dsv4.Attention:
    layer = dsv4.Attention(config, 0, device=draw.device, dtype=dtype)
    for name, weight in layer.named_parameters():
        if not name.endswith("norm.weight"):
            draw.fill(weight, weight.shape[1] ** -0.5 if name.endswith("proj.weight") else 1.0)
    return layer


def _entry_rows(listing: Listing, position: int) -> Tensor:
    """[sequences, entries]: where each visible entry lies in its flattened pool."""
    shape = listing.geometry
    entry = torch.arange(position // shape.ratio, device=listing.table.device)
    return listing.table[listing.sequences.slots][:, entry // shape.capacity] * shape.capacity + entry % shape.capacity


def _make_close_calls_alike(inputs: LayerInputs, position: int) -> None:
    """Rounding decides the last few picks, and one pick moves the output by more than the tolerance.

    So the entries that rank near the cut get one and the same row. The indexer's keys, and its work, stay as they are.
    """
    layer, x, listing = inputs.layer, inputs.x, inputs.listing
    indexer, lists, k = layer.compressor.indexer, listing.lists, layer.config.index_topk
    q = indexer.q_b_proj(layer.q_a_norm(layer.q_a_proj(x))).unflatten(1, (layer.config.index_n_heads, -1))
    q = rotate(q.float(), lists.rotations[:, None]).to(x.dtype)
    pool, key_pool = (compressor.pool for compressor in inputs.state.compressors)
    rows = _entry_rows(listing, position)
    metadata = listing.table, lists.slots, lists.visible
    weights = indexer.scorer.weights_proj(x)
    scores = indexer_scores(q, weights, key_pool, *metadata, max_entries=rows.shape[1], pipeline="torch")
    close = rows.gather(1, scores.argsort(1, descending=True)[:, k - k // 4 : k + k // 4])
    pool.flatten(0, 1)[close] = pool.flatten(0, 1)[close[:, :1]]
