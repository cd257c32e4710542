"""`rapt warm`: compile a model's kernels ahead of its first call."""

import os
import time
from collections.abc import Collection, Mapping
from concurrent.futures import BrokenExecutor
from dataclasses import replace
from typing import Annotated, Any

import torch
import typer

from rapt.cli.output import CommandError, bad_input_as_error, say
from rapt.cli.shape_flags import ShapeFlags, with_shape_flags
from rapt.problem.dsv4.formats import FORMATS
from rapt.problem.hardware import INTERPRETER, Hardware, device_hardware
from rapt.problem.spec import Addressing
from rapt.runtime.releases import triton_release
from rapt.tuning.steps import UNPAGED, USUAL, Model, Part
from rapt.tuning.warming import compile_kernels, needed_kernels

# Each process holds its own PyTorch, of about a gigabyte.
MOST_DEFAULT_JOBS = 8

_PAGED = (Part.PREFILL, Part.DECODE)
_PARTS_WITH = {
    "fp8_cache": (*_PAGED, Part.APPEND),
    "kv_format": (Part.SPARSE,),
    "page_size": (*_PAGED, Part.APPEND),
    "dropout": UNPAGED,
    "deterministic": (*UNPAGED, Part.SPARSE),
    **dict.fromkeys(("window", "invariant"), (*UNPAGED, *_PAGED)),
    **dict.fromkeys(("softcap", "sinks", "lse", "pipeline"), (*UNPAGED, *_PAGED, Part.SPARSE)),
}


@with_shape_flags(without=("q_lens", "batch", "causal", "bias"))
def warm(
    flags: ShapeFlags,
    parts: Annotated[
        list[Part] | None, typer.Argument(help="The calls to compile. Default: all but sparse.", show_default=False)
    ] = None,
    sinks: Annotated[bool, typer.Option("--sinks", help="The calls have sinks.")] = False,
    lse: Annotated[bool, typer.Option("--lse", help="The calls return the LSE.")] = False,
    kv_format: Annotated[
        str | None, typer.Option(help=f"Sparse calls read pages of FP8 rows: {' or '.join(FORMATS)}.")
    ] = None,
    backward: Annotated[bool, typer.Option(help="Compile the gradients of dense, varlen and sparse calls too.")] = True,
    jobs: Annotated[
        int | None, typer.Option(min=1, max=256, help=f"Processes. Default: one a core, up to {MOST_DEFAULT_JOBS}.")
    ] = None,
) -> None:
    """Compile all that a model's attention needs into Triton's cache. Needs no GPU."""
    parts = list(dict.fromkeys(parts or USUAL))
    _check_flags_are_used(
        vars(flags) | {"sinks": sinks, "lse": lse, "backward": backward, "kv_format": kv_format}, parts
    )
    with bad_input_as_error():
        hardware = _hardware(flags)
        shape = replace(flags, dropout=None, deterministic=False).shape(Addressing.PAGED, "1")
        shape, pipeline = replace(shape, dropout_p=flags.dropout or 0.0), flags.pipeline
        model = Model(shape, backward, lse, sinks, flags.deterministic, flags.invariant, pipeline, kv_format)
        if pipeline is not None and pipeline.partition(".")[0] == "torch":
            raise ValueError(f"--pipeline is {pipeline!r}, which has no kernels to compile")
        start = time.perf_counter()
        kernels = needed_kernels(model, parts, hardware)

    from triton import knobs

    say(f"Compiling {len(kernels)} kernels for {hardware.arch} into {knobs.cache.dir}")
    failed = 0
    try:
        compiled = compile_kernels(model, hardware, kernels, jobs or min(_cores(), MOST_DEFAULT_JOBS))
        for number, (kernel, seconds, fault) in enumerate(compiled, start=1):
            outcome = f"{seconds:.1f} s" if fault is None else f"FAILED: {fault}"
            say(f"[{number}/{len(kernels)}] {kernel.step.part}: {kernel.function}, {outcome}")
            failed += fault is not None
    except BrokenExecutor as error:
        raise CommandError("a compiling process died; if memory ran out, give a smaller --jobs") from error
    say(f"{len(kernels) - failed} of {len(kernels)} kernels are ready, after {time.perf_counter() - start:.0f} s")
    if failed:
        raise typer.Exit(1)


def _check_flags_are_used(given: Mapping[str, Any], parts: Collection[Part]) -> None:
    parts_with = _PARTS_WITH | ({"page_size": (Part.SPARSE,)} if given["kv_format"] else {})
    for flag, users in parts_with.items():
        if given[flag] is not None and given[flag] is not False and not set(users) & set(parts):
            kinds = " and ".join(filter(None, (", ".join(users[:-1]), users[-1])))
            raise CommandError(f"--{flag.replace('_', '-')} is for {kinds} calls, and none was asked for")
    if given["deterministic"] and not given["backward"]:
        raise CommandError("--deterministic is for gradients, which --no-backward leaves out")
    if given["deterministic"] and given["kv_format"] and set(parts) == {Part.SPARSE}:
        raise CommandError("--deterministic is for gradients, which FP8 rows do not have")


def _hardware(flags: ShapeFlags) -> Hardware:
    if triton_release() is None:
        raise ValueError("the kernels need Triton, which is not installed")
    if device_hardware(torch.device("cpu")) == INTERPRETER:
        raise ValueError("TRITON_INTERPRET is set, and interpreted kernels are not compiled; unset it")
    hardware = flags.hardware()
    if not hardware.is_gpu:
        raise ValueError(f"--target is {flags.target!r}, which has no kernels to compile; it must be a GPU")
    return hardware


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
