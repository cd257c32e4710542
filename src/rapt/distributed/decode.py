"""Attention over keys that are spread across ranks, for queries that every rank has."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from rapt.distributed.ranks import Group, Ranks, device_of, ranks_of
from rapt.ops.attention import paged_attention
from rapt.ops.merge import merge
from rapt.problem.audit import audit_wanted
from rapt.problem.call import check_sinks
from rapt.problem.memory import VECTOR_BYTES
from rapt.problem.scalars import check_flag
from rapt.problem.tensors import COMPUTE_DTYPES, check_shape, check_tensor, refuse_gradients
from rapt.problem.tracing import outside_graphs
from rapt.runtime.launch import captures

_Part = tuple[Tensor, Tensor]
# Groups whose ranks have compared a call. Comparing each would make every step of decode wait for the device.
_COMPARED: weakref.WeakSet[Group] = weakref.WeakSet()


def sharded_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    group: Group = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    pipeline: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """One token for each request, attending to the keys in every rank's cache. Every member of the group must call it.

    The arguments are those of `rapt.paged_attention`. q, scale, softcap and sinks are the same on every rank. The
    caches, their scales, page_table and kv_lens are each rank's own: it may hold any of a request's keys, or none.

    Returns:
        The output, or (output, LSE) with return_lse, with the same bits on every rank.
    """
    arguments = (q, k_cache, v_cache, page_table, kv_lens)

    def attend(ranks: Ranks) -> tuple[_Part, str]:
        check_flag("return_lse", return_lse)
        check_sinks(sinks, check_tensor("q", q, COMPUTE_DTYPES, None, ("batch", "heads", "dim")).shape[1], q.device)
        refuse_gradients({"sinks": sinks})
        out, lse = paged_attention(
            *arguments,
            k_scale=k_scale,
            v_scale=v_scale,
            scale=scale,
            softcap=softcap,
            sinks=sinks if ranks.rank == 0 else None,  # counted once
            return_lse=True,
            pipeline=pipeline,
        )
        return (out, lse), f"{_summary(out)}, scale={scale}, softcap={softcap} and {'no ' * (sinks is None)}sinks"

    out, lse = outside_graphs(_merge_parts)(q, attend, group)
    return (out, lse) if return_lse else out


def merge_ranks(out: Tensor, lse: Tensor, *, group: Group = None) -> tuple[Tensor, Tensor]:
    """`rapt.merge` of every rank's (output, LSE), with the same bits on each. Give sinks to one rank's part only.

    It takes one all-gather, and has no gradient. Every member of the group must call it.
    """

    def check(ranks: Ranks) -> tuple[_Part, str]:
        if check_tensor("out", out, COMPUTE_DTYPES).ndim == 0 or out.shape[-1] == 0:
            raise ValueError(f"out has shape {list(out.shape)}; it must be [..., dim], with dim at least 1")
        check_tensor("lse", lse, (torch.float32,), out.device)
        check_shape("lse", lse, out.shape[:-1], "the shape of out without its last axis")
        refuse_gradients({"out": out, "lse": lse})
        return (out, lse), _summary(out)

    return outside_graphs(_merge_parts)(out, check, group)


def _summary(out: Tensor) -> str:
    return f"an output {list(out.shape)} of {out.dtype}"


def _merge_parts(like: object, own_part: Callable[[Ranks], tuple[_Part, str]], group: Group) -> _Part:
    ranks = ranks_of(group)
    if not captures(device_of(like)) and (ranks.group not in _COMPARED or audit_wanted(torch.device("cpu"))):
        out, lse = ranks.agree(like, lambda: own_part(ranks))
        _COMPARED.add(ranks.group)
    else:
        (out, lse), _ = own_part(ranks)

    if out.numel() == 0:
        return merge([out], [lse])
    # One message holds both, each starting on a boundary at which the kernels read fastest.
    lse_start = _rounded_up(out.nbytes)
    message = out.new_empty(lse_start + _rounded_up(lse.nbytes), dtype=torch.uint8)

    def unpack(message: Tensor) -> _Part:
        out_bytes, lse_bytes = message[: out.nbytes], message[lse_start : lse_start + lse.nbytes]
        return out_bytes.view(out.dtype).view(out.shape), lse_bytes.view(lse.dtype).view(lse.shape)

    for place, part in zip(unpack(message), (out, lse), strict=True):
        place.copy_(part)
    # Every rank merges the same parts in the same order, and so gets the same bits.
    outs, lses = zip(*map(unpack, ranks.gather(message)), strict=True)
    return merge(outs, lses)


def _rounded_up(size: int) -> int:
    return size + -size % VECTOR_BYTES
