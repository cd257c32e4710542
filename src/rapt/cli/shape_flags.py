"""The flags that describe a call, shared by `rapt explain`, `plan`, `tune` and `warm`."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
import typer

from rapt.bench.cases import Shape
from rapt.cli.lengths import MAX_REQUESTS, parse_length, parse_lengths
from rapt.dispatch.tables import DTYPES
from rapt.problem.hardware import TARGETS, Hardware, device_hardware, named_hardware
from rapt.problem.spec import MAX_HEAD_DIM, MAX_ROWS, Addressing

TARGET_WITHOUT_GPU = "sm90"
DEFAULT_PAGE_SIZE = 16

Kind = Annotated[Addressing, typer.Argument(help="The kind of call.", case_sensitive=False)]
KvLens = Annotated[str, typer.Option(help="Keys of each request, new tokens included: '128k 127x1k', or @FILE.")]
QLens = Annotated[
    str | None,
    typer.Option(help="New tokens of each request, or one number for all. Default: 1 if paged, else as many as keys."),
]
Batch = Annotated[int, typer.Option(min=1, max=1 << 16, help="Repeat the requests this many times.")]
Heads = Annotated[int, typer.Option(min=1, max=1 << 16, help="Query heads.")]
KvHeads = Annotated[int | None, typer.Option(min=1, max=1 << 16, help="Key/value heads. Default: as many as --heads.")]
Dim = Annotated[int, typer.Option(min=1, max=MAX_HEAD_DIM, help="Head dim of queries and keys.")]
VDim = Annotated[int | None, typer.Option(min=1, max=MAX_HEAD_DIM, help="Head dim of values. Default: --dim.")]
Dtype = Annotated[str, typer.Option(help=f"One of {', '.join(DTYPES)}.")]
Fp8Cache = Annotated[bool, typer.Option("--fp8-cache", help="The paged cache is FP8 e4m3.")]
Latent = Annotated[bool, typer.Option("--latent", help="Values are the first --v-dim columns of the keys.")]
PageSize = Annotated[int | None, typer.Option(min=1, max=1 << 20, help=f"Keys a page. Default: {DEFAULT_PAGE_SIZE}.")]
Causal = Annotated[bool | None, typer.Option("--causal/--no-causal", help="Default: causal only if paged.")]
Window = Annotated[str | None, typer.Option(help="Earlier keys that a query sees, such as 4095 or 4k.")]
Softcap = Annotated[float | None, typer.Option(help="Cap the scores with tanh at this value.")]
Bias = Annotated[bool, typer.Option("--bias", help="Add a bias matrix to a dense call.")]
Dropout = Annotated[float | None, typer.Option(help="Drop this share of a dense or varlen call's weights.")]
Deterministic = Annotated[bool, typer.Option("--deterministic", help="Ask for the same gradient bits every run.")]
Invariant = Annotated[bool, typer.Option("--invariant", help="Ask a paged call for batch-invariant bits.")]
Pipeline = Annotated[str | None, typer.Option(help="Force a pipeline or back end.")]
Target = Annotated[
    str | None,
    typer.Option(
        help=f"One of {', '.join(TARGETS)}. Default: this machine's GPU, or {TARGET_WITHOUT_GPU} without one."
    ),
]


def target_hardware(target: str | None) -> Hardware:
    if target is None and torch.cuda.is_available():
        return device_hardware(torch.device("cuda", torch.cuda.current_device()))
    return named_hardware(TARGET_WITHOUT_GPU if target is None else target)


def shape_from_flags(kind: Addressing, flags: Mapping[str, Any]) -> Shape:
    """`flags` holds a command's parameters by name. Raises ValueError where they do not describe a call."""
    is_paged = kind is Addressing.PAGED
    needs = {"fp8_cache": Addressing.PAGED, "page_size": Addressing.PAGED, "bias": Addressing.DENSE}
    for flag, needed in needs.items():
        if flags.get(flag) and kind is not needed:
            raise ValueError(f"--{flag.replace('_', '-')} is for {needed.value} calls, and this one is {kind.value}")
    for flag in ("dropout", "deterministic"):
        if flags.get(flag) and is_paged:
            raise ValueError(f"--{flag} is for dense and varlen calls, and this one is paged")
    if flags["dtype"] not in DTYPES:
        raise ValueError(f"--dtype is {flags['dtype']!r}; it must be one of {', '.join(DTYPES)}")
    v_dim = flags["v_dim"] or flags["dim"]
    if flags["latent"] and v_dim > flags["dim"]:
        raise ValueError(f"--v-dim is {v_dim}; with --latent it must be at most --dim, {flags['dim']}")
    q_lens, kv_lens = _request_lengths(kind, flags["q_lens"], flags["kv_lens"], flags["batch"])
    return Shape(
        kind,
        q_lens,
        kv_lens,
        flags["heads"],
        flags["kv_heads"] or flags["heads"],
        flags["dim"],
        v_dim,
        dtype=DTYPES[flags["dtype"]],
        fp8_cache=flags["fp8_cache"],
        page_size=flags["page_size"] or DEFAULT_PAGE_SIZE,
        causal=is_paged if flags["causal"] is None else flags["causal"],
        window_left=None if flags["window"] is None else parse_length("--window", flags["window"]),
        softcap=flags.get("softcap"),
        has_bias=flags.get("bias", False),
        v_in_k=flags["latent"],
    )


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
