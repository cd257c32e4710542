"""What a benchmark case is: a shape, what is measured on it, and who competes."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch

from rapt.bench.patterns import visible_share
from rapt.dispatch.tables import DTYPES
from rapt.problem.spec import Addressing

if TYPE_CHECKING:
    from rapt.bench.workload import Workload

AUTOMATIC = "auto"  # stands for Rapt's own choice of pipeline
FP8_INPUTS = "fp8"
LONGEST_LISTING = 4


@dataclass(frozen=True)
class Shape:
    """An attention call without its data. A dense batch repeats one query length and one key length."""

    addressing: Addressing
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    heads: int
    kv_heads: int
    dim: int
    v_dim: int
    dtype: torch.dtype = torch.bfloat16
    fp8_cache: bool = False
    page_size: int = 16
    causal: bool = False
    window_left: int | None = None
    softcap: float | None = None
    has_bias: bool = False  # [1, bias_heads, queries, keys]
    v_in_k: bool = False  # latent attention: the value is a view of the key's first v_dim columns
    score_deviation: float = 1.0  # of the scaled scores; unit normal inputs give 1
    sink_gap: float | None = None  # nats by which each sequence's first key scores above the mean of the others
    bias_heads: int = 1
    learns_bias: bool = False
    pattern: str | None = None  # one of `patterns.PATTERNS`
    given_as: str | None = None  # the option through which Rapt gets the pattern
    shared_keys: int = 0  # the whole pages with which every request begins
    with_offsets: bool = False  # Rapt gets q_offsets even for decode
    dropout_p: float = 0.0
    eight_bit: str | None = None  # a mode of `quantize`, or FP8_INPUTS; the inputs are still drawn in 16 bits

    @property
    def batch(self) -> int:
        return len(self.q_lens)

    @property
    def kv_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8_cache else self.dtype

    @property
    def is_decode(self) -> bool:
        return set(self.q_lens) == {1}

    @property
    def is_peaked(self) -> bool:
        return self.score_deviation > 1 or self.sink_gap is not None

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that this shape stands for."""
        window = None if self.window_left is None else (self.window_left, None)
        return {"causal": self.causal, "window": window, "softcap": self.softcap, "dropout_p": self.dropout_p}

    def describe(self) -> str:
        lengths = f"lengths {format_lengths(self.kv_lens)}"
        if self.q_lens != self.kv_lens:
            lengths = f"queries {format_lengths(self.q_lens)}, keys {format_lengths(self.kv_lens)}"
        parts = (
            self.addressing.value,
            lengths,
            f"{self.heads} heads" + (f" on {self.kv_heads}" if self.kv_heads != self.heads else ""),
            f"dim {self.dim}" + (f"/{self.v_dim}" if self.v_dim != self.dim else ""),
            next(name for name, dtype in DTYPES.items() if dtype == self.dtype),
            self.fp8_cache and "FP8 cache",
            self.eight_bit and ("FP8 inputs" if self.eight_bit == FP8_INPUTS else f"quantize={self.eight_bit}"),
            self.v_in_k and "latent",
            self.addressing is Addressing.PAGED and f"pages of {self.page_size}",
            self.shared_keys > 0 and f"the first {format_lengths([self.shared_keys])} keys shared",
            self.with_offsets and "with q_offsets",
            self.causal and "causal",
            self.window_left is not None and f"window {self.window_left} to the left",
            self.softcap is not None and f"softcap {self.softcap:g}",
            self.dropout_p > 0 and f"dropout {self.dropout_p:g}",
            self.has_bias and ("learned bias" if self.learns_bias else "bias"),
            self.bias_heads > 1 and "one for each head",
            self.pattern is not None and f"{self.pattern} as {self.given_as}",
            self.score_deviation != 1 and f"score deviation {self.score_deviation:g}",
            self.sink_gap is not None and f"a sink key {self.sink_gap:g} nats up",
        )
        return ", ".join(part for part in parts if part)

    def visible_keys(self, request: int) -> tuple[torch.Tensor, torch.Tensor]:
        """For each of a request's queries, the first key that it sees and one past the last."""
        q_len, kv_len = self.q_lens[request], self.kv_lens[request]
        diagonal = torch.arange(kv_len - q_len, kv_len)
        first = torch.zeros_like(diagonal) if self.window_left is None else diagonal - self.window_left
        end = diagonal + 1 if self.causal else torch.full_like(diagonal, kv_len)
        return first.clamp(min=0), end.clamp(min=0)

    def flops(self) -> int:
        """Two products for each visible (query, key, head); masked pairs do not count."""
        pairs = sum(int((end - first).sum()) for first, end in map(self.visible_keys, range(self.batch)))
        return 2 * (self.dim + self.v_dim) * self.heads * round(pairs * visible_share(self))

    def bytes_moved(self) -> int:
        """The least memory traffic: each input that matters read once, and the output written once."""
        keys = sum(int(end[-1] - first[0]) for first, end in map(self.visible_keys, range(self.batch)) if len(end))
        keys -= (self.batch - 1) * self.shared_keys
        kv_width = self.dim if self.v_in_k else self.dim + self.v_dim
        elements = sum(self.q_lens) * self.heads * (self.dim + self.v_dim)
        if self.has_bias:
            elements += self.bias_heads * self.q_lens[0] * self.kv_lens[0]
        return elements * self.dtype.itemsize + keys * self.kv_heads * kv_width * self.kv_dtype.itemsize


def format_lengths(lengths: Sequence[int]) -> str:
    """As the command line takes them, or only their range where that would be long."""

    def short(length: int) -> str:
        return f"{length >> 10}k" if length and length % 1024 == 0 else str(length)

    runs = [(length, len(list(run))) for length, run in groupby(lengths)]
    if len(runs) > LONGEST_LISTING:
        return f"{len(lengths)} of {short(min(lengths))} to {short(max(lengths))}"
    return " ".join(short(length) if count == 1 else f"{count}x{short(length)}" for length, count in runs)


def dense(batch: int, length: int, heads: int, kv_heads: int | None = None, dim: int = 128, **options: Any) -> Shape:
    lengths = (length,) * batch
    return Shape(Addressing.DENSE, lengths, lengths, heads, kv_heads or heads, dim, dim, **options)


def varlen(lengths: list[int], heads: int, kv_heads: int | None = None, dim: int = 128, **options: Any) -> Shape:
    return Shape(Addressing.VARLEN, tuple(lengths), tuple(lengths), heads, kv_heads or heads, dim, dim, **options)


def paged(requests: list[tuple[int, int]], heads: int = 64, kv_heads: int = 8, dim: int = 128, **options: Any) -> Shape:
    """`requests` holds (new tokens, total length) pairs."""
    q_lens, kv_lens = zip(*requests, strict=True)
    return Shape(Addressing.PAGED, q_lens, kv_lens, heads, kv_heads, dim, **{"v_dim": dim, "causal": True, **options})


class Task(StrEnum):
    """What the contenders compute, and so how their results are checked."""

    FORWARD = "forward"
    BACKWARD = "backward"
    FORWARD_AND_BACKWARD = "forward and backward"
    TILE_ASSIGNMENT = "tile assignment"
    SPARSE_ATTENTION = "sparse attention"
    INDEXER_SCORES = "indexer scores"
    TOP_K = "top-k"
    TRANSLATION = "translation of picks"
    RING_WRITE = "ring write"
    LAYER_STEP = "layer step"
    GROWING_DECODE = "decode on a growing cache"
    NEW_PLAN = "new plan"
    TRAINING_STEP = "training step"
    DIFFUSION_STEP = "diffusion step"


class Measure(StrEnum):
    DEVICE = "device time"
    SUSTAINED = "device time under sustained load"
    HOST = "host time of an eager call"
    EAGER = "wall time of eager calls"
    PLANNING = "planning time"
    MEMORY = "peak memory beyond the inputs"


@dataclass(frozen=True)
class Case:
    suite: str
    label: str
    shape: "Shape | Workload"
    peers: tuple[str, ...] = ()
    measures: tuple[Measure, ...] = (Measure.DEVICE,)
    task: Task = Task.FORWARD
    with_invariant: bool = False  # time `invariant=True` beside the default
    without_lookahead: bool = False  # time each whole-K pipeline so too; for dense cases
    deterministic: tuple[bool, ...] = (False,)  # the modes in which Rapt computes gradients
    pipelines: tuple[str, ...] = (AUTOMATIC,)  # those that are timed, unless the run names its own

    @property
    def name(self) -> str:
        return f"{self.suite}/{self.label}"

    def work(self) -> tuple[int, int]:
        """FLOPs and bytes. Backward has five products to forward's two, and moves each tensor and its gradient."""
        products, passes = {Task.BACKWARD: (5, 2), Task.FORWARD_AND_BACKWARD: (7, 3)}.get(self.task, (2, 1))
        return self.shape.flops() * products // 2, self.shape.bytes_moved() * passes
