"""The flags that describe a call, shared by `rapt explain`, `plan`, `tune` and `warm`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import wraps
from inspect import Signature, signature
from typing import Annotated, Any

import torch
from typer import Argument, Option

from rapt.bench.cases import Shape
from rapt.cli.lengths import MAX_REQUESTS, parse_length, parse_lengths
from rapt.dispatch.tables import DTYPES
from rapt.problem.hardware import TARGETS, Hardware, device_hardware, named_hardware
from rapt.problem.spec import MAX_HEAD_DIM, MAX_ROWS, Addressing

TARGET_WITHOUT_GPU = "sm90"
TARGET_HELP = f"One of {', '.join(TARGETS)}. Default: this machine's GPU, or {TARGET_WITHOUT_GPU} without one."
Q_LENS_HELP = "New tokens of each request, or one number for all. Default: 1 if paged, else as many as keys."
KV_HEADS_HELP = "Key/value heads. Default: as many as --heads."

Command = Callable[..., None]
Kind = Annotated[Addressing, Argument(help="The kind of call.", case_sensitive=False)]
KvLens = Annotated[str, Option(help="Keys of each request, new tokens included: '128k 127x1k', or @FILE.")]


@dataclass(frozen=True)
class ShapeFlags:
    """Each field is a flag. One that a command lacks keeps its default."""

    q_lens: Annotated[str | None, Option(help=Q_LENS_HELP)] = None
    batch: Annotated[int, Option(min=1, max=1 << 16, help="Repeat the requests this many times.")] = 1
    heads: Annotated[int, Option(min=1, max=1 << 16, help="Query heads.")] = 32
    kv_heads: Annotated[int | None, Option(min=1, max=1 << 16, help=KV_HEADS_HELP)] = None
    dim: Annotated[int, Option(min=1, max=MAX_HEAD_DIM, help="Head dim of queries and keys.")] = 128
    v_dim: Annotated[int | None, Option(min=1, max=MAX_HEAD_DIM, help="Head dim of values. Default: --dim.")] = None
    dtype: Annotated[str, Option(help=f"One of {', '.join(DTYPES)}.")] = "bf16"
    fp8_cache: Annotated[bool, Option("--fp8-cache", help="The paged cache is FP8 e4m3.")] = False
    latent: Annotated[bool, Option("--latent", help="Values are the first --v-dim columns of the keys.")] = False
    page_size: Annotated[int | None, Option(min=1, max=1 << 20, help=f"Keys a page. Default: {Shape.page_size}.")] = (
        None
    )
    causal: Annotated[bool | None, Option("--causal/--no-causal", help="Default: causal only if paged.")] = None
    window: Annotated[str | None, Option(help="Earlier keys that a query sees, such as 4095 or 4k.")] = None
    softcap: Annotated[float | None, Option(help="Cap the scores with tanh at this value.")] = None
    bias: Annotated[bool, Option("--bias", help="Add a bias matrix to a dense call.")] = False
    dropout: Annotated[float | None, Option(help="Drop this share of a dense or varlen call's weights.")] = None
    deterministic: Annotated[bool, Option("--deterministic", help="Ask for the same gradient bits every run.")] = False
    invariant: Annotated[bool, Option("--invariant", help="Ask for batch-invariant bits.")] = False
    pipeline: Annotated[str | None, Option(help="Force a pipeline or back end.")] = None
    target: Annotated[str | None, Option(help=TARGET_HELP)] = None

    def hardware(self) -> Hardware:
        if self.target is None and torch.cuda.is_available():
            return device_hardware(torch.device("cuda", torch.cuda.current_device()))
        return named_hardware(TARGET_WITHOUT_GPU if self.target is None else self.target)

    def shape(self, kind: Addressing, kv_lens: str) -> Shape:
        """Raises ValueError where the flags do not describe a call."""
        is_paged = kind is Addressing.PAGED
        needs = {"fp8_cache": Addressing.PAGED, "page_size": Addressing.PAGED, "bias": Addressing.DENSE}
        for flag, needed in needs.items():
            if getattr(self, flag) and kind is not needed:
                raise ValueError(
                    f"--{flag.replace('_', '-')} is for {needed.value} calls, and this one is {kind.value}"
                )
        for flag in ("dropout", "deterministic"):
            if getattr(self, flag) and is_paged:
                raise ValueError(f"--{flag} is for dense and varlen calls, and this one is paged")
        if self.dtype not in DTYPES:
            raise ValueError(f"--dtype is {self.dtype!r}; it must be one of {', '.join(DTYPES)}")
        v_dim = self.v_dim or self.dim
        if self.latent and v_dim > self.dim:
            raise ValueError(f"--v-dim is {v_dim}; with --latent it must be at most --dim, {self.dim}")
        return Shape(
            kind,
            *_request_lengths(kind, self.q_lens, kv_lens, self.batch),
            self.heads,
            self.kv_heads or self.heads,
            self.dim,
            v_dim,
            dtype=DTYPES[self.dtype],
            fp8_cache=self.fp8_cache,
            page_size=self.page_size or Shape.page_size,
            causal=is_paged if self.causal is None else self.causal,
            window_left=None if self.window is None else parse_length("--window", self.window),
            softcap=self.softcap,
            dropout_p=self.dropout or 0.0,
            has_bias=self.bias,
            v_in_k=self.latent,
        )


def with_shape_flags(without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Typer sees the fields of `ShapeFlags` in place of the command's first parameter, which gets their values."""
    shared = {name: flag for name, flag in signature(ShapeFlags).parameters.items() if name not in without}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def gather(**given: Any) -> None:
            flags = ShapeFlags(**{name: given.pop(name) for name in shared})
            command(flags, **given)

        _, *own = signature(command).parameters.values()
        parameters = [*own, *shared.values()]
        gather.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gather

    return decorate


def _request_lengths(
    kind: Addressing, q_text: str | None, kv_text: str, repeats: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    kv_lens = parse_lengths("--kv-lens", kv_text)
    if (requests := len(kv_lens) * repeats) > MAX_REQUESTS:
        raise ValueError(f"--kv-lens and --batch make {requests:,} requests; a batch may have up to {MAX_REQUESTS:,}")
    if q_text is not None:
        q_lens = parse_lengths("--q-lens", q_text)
    else:
        q_lens = [1] if kind is Addressing.PAGED else kv_lens
    if len(q_lens) == 1:
        q_lens = q_lens * len(kv_lens)
    if len(q_lens) != len(kv_lens):
        raise ValueError(f"--q-lens has {len(q_lens)} lengths and --kv-lens has {len(kv_lens)}; they must agree")
    if kind is Addressing.DENSE and len(set(zip(q_lens, kv_lens, strict=True))) > 1:
        raise ValueError("the requests differ in length, and those of a dense call cannot; use varlen")
    if kind is Addressing.PAGED and q_text is not None:
        for index, (q_len, kv_len) in enumerate(zip(q_lens, kv_lens, strict=True)):
            if q_len > kv_len:
                raise ValueError(f"request {index} has {q_len} new tokens but {kv_len} keys; --kv-lens counts them too")
    for option, lengths in (("--q-lens", q_lens), ("--kv-lens", kv_lens)):
        if sum(lengths) * repeats > MAX_ROWS:
            raise ValueError(f"{option} adds up to more than {MAX_ROWS:,} tokens over the batch")
    return tuple(q_lens) * repeats, tuple(kv_lens) * repeats
