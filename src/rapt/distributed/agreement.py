"""What the ranks of a context-parallel call check and compare before any tensor travels."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from rapt.distributed.ranks import Ranks
from rapt.ops.attention import attention, varlen_attention
from rapt.ops.explain import explain
from rapt.ops.unpaged import ATTENTION
from rapt.problem.audit import _audit_offsets
from rapt.problem.options import Options
from rapt.problem.spec import Problem
from rapt.problem.tensors import count_requests, requires_grad
from rapt.problem.unpaged import Inputs, describe_unpaged
from rapt.runtime.launch import captures

# Summaries of offsets that passed. Only checks are skipped on its word, so a stale entry changes no result.
_COMPARED = WeakTensorKeyDictionary()


def check_call(inputs: Inputs, offsets: Tensor | None, options: Options, exchanges: bool) -> tuple[Problem, str]:
    """Checks a rank's own arguments, and sums them up. `exchanges` says that an all-to-all moves inputs and results."""
    recorded = ATTENTION.records_gradient(inputs, options)
    problem = describe_unpaged(inputs, options).problem
    q, k, v = (list(tensor.shape) for tensor in inputs.tensors)
    summary = (
        f"q {q}, k {k} and v {v} of {problem.dtype} in layout {inputs.layout!r}, window={problem.window[:2]}, "
        f"scale={problem.scale}, softcap={problem.softcap}, {'no ' * (options.sinks is None)}sinks, "
        f"{'no' if offsets is None else _count_documents(offsets, problem, inputs.q.device) + 1} offsets "
        f"and {'a' if recorded else 'no'} gradient"
    )
    if exchanges:
        only_sinks = recorded and not any(map(requires_grad, inputs.tensors))
        summary += f"{' of the sinks alone' * only_sinks}, with return_lse={options.return_lse}"
    return problem, summary


def _count_documents(offsets: Tensor, problem: Problem, device: torch.device) -> int:
    documents = count_requests("offsets", offsets, device)
    if problem.batch != 1:
        raise ValueError(f"q has batch size {problem.batch}; with offsets it must be 1, so lay the rows end to end")
    if problem.q_rows != problem.kv_rows:
        raise ValueError(f"q has {problem.q_rows} tokens and k has {problem.kv_rows}; with offsets they must be equal")
    return documents


def local_call(qkv: Sequence[Tensor], offsets: Tensor | None) -> tuple[Callable[..., Any], list[Tensor]]:
    """The public call for [batch, tokens, heads, dim] tensors, and its arguments."""
    if offsets is None:
        return attention, [*qkv]
    return varlen_attention, [*(x.squeeze(0) for x in qkv), offsets, offsets]


def explain_call(qkv: Sequence[Tensor], offsets: Tensor | None, options: Options) -> None:
    """Raises if no pipeline would take the call."""
    call, arguments = local_call(qkv, offsets)
    explain(call, *arguments, **options._asdict())


def compare_offsets(ranks: Ranks, offsets: Tensor, tokens: int) -> None:
    """Raises on every rank unless all have the same offsets, which rise within the whole sequence's `tokens`.

    That reads them on the host, so a model's layers, which share the tensor, do it once.
    """

    def check() -> tuple[str, str]:
        host = offsets.to("cpu", torch.int64)
        _audit_offsets("offsets", host, tokens, "tokens of all ranks together")
        summary = f"offsets with {checksum(host)}"
        return summary, summary

    if captures(offsets.device):
        return
    stamp = tokens, None if offsets.is_inference() else offsets._version
    known = _COMPARED.get(offsets, {}).get(stamp, "")
    # Every rank takes part, whatever it knows: each may have picked another of the tensors that passed.
    if not (ranks.all_have(known, offsets.device) and known):
        _COMPARED[offsets] = {stamp: ranks.agree(offsets, check)}


def checksum(integers: Tensor) -> str:
    return f"checksum {zlib.crc32(str(integers.tolist()).encode()):08x}"
