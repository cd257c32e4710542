"""The public call: checks the arguments, allocates the result and picks the kernels or their host version."""

from typing import Any, Literal

import torch
from torch import Tensor

from rapt.problem.audit import audit_wanted
from rapt.problem.errors import UnsupportedError
from rapt.problem.hardware import INTERPRETER, device_hardware
from rapt.problem.scalars import check_choice, check_flag, integer, integer_or_symbol
from rapt.problem.spec import INT32_MAX
from rapt.problem.tensors import (
    INDEX_DTYPES,
    check_are_tensors,
    check_lengths,
    check_offsets,
    check_tensor,
    count_requests,
)
from rapt.problem.tracing import fx_node, is_traced, without_guards
from rapt.schedule.assign.host import assign_on_host
from rapt.schedule.assign.records import AssignProblem, LengthSource, TileAssignment, most_tiles

# Kernels index in int32, and may look a block or a tile beyond the last entry.
MAX_COUNT = 2**30


def assign_tiles(
    q_offsets: Tensor | None,
    kv_offsets: Tensor | None,
    *,
    max_tokens: int,
    num_heads: int,
    tile_size: int,
    num_buckets: int,
    q_lens: Tensor | None = None,
    kv_lens: Tensor | None = None,
    causal: bool = False,
    policy: Literal["parallel", "greedy"] = "parallel",
) -> TileAssignment:
    """Shares every (request, head, query tile) of a ragged batch among buckets, for a persistent kernel of your own.

    Tiles are never split, and a bucket may be empty. On a GPU nothing is read back, so the call can be captured in a
    CUDA graph. The same arguments give the same result on every run and every device.

    Args:
        q_offsets, kv_offsets: [batch + 1], int32 or int64. Either may be None if its lengths are given.
        max_tokens: A bound on the sum of the query lengths, which sets the size of the result.
        num_heads: Each query tile is assigned once for each head.
        tile_size: Query rows in a tile.
        num_buckets: Usually the number of programs in the consuming kernel. At most 16384 on a GPU.
        q_lens, kv_lens: [batch]. If given, they are used in place of the offsets' differences.
        causal: Whether a row sees only the keys up to its own, the last row being aligned with the last key.
        policy: "parallel" balances visible keys plus an overhead for each tile, and has tiles of one (request, head)
            run at the same time. It counts at most 2**28 keys of a request.
            "greedy" is the classic rule, and takes one serial step a tile: by head, then by request, then from the
            last tile to the first, each goes to the lightest bucket, the lowest on a tie.
            There tile t of n costs kv_len, or max(kv_len - (n - 1 - t) * tile_size, 0) if causal.

    Negative lengths count as 0, and a batch of more than `max_tokens` query rows leaves every bucket empty.
    With RAPT_CHECK=1 the call synchronises and raises `ValueError` for either.
    """
    tensors = (q_offsets, kv_offsets, q_lens, kv_lens)
    counts = {"max_tokens": max_tokens, "num_heads": num_heads, "tile_size": tile_size, "num_buckets": num_buckets}
    check_flag("causal", causal)
    check_choice("policy", policy, ("parallel", "greedy"))
    if not is_traced(q_lens if q_offsets is None else q_offsets):
        return _run(*tensors, *counts.values(), causal, policy)
    options = {"q_lens": q_lens, "kv_lens": kv_lens, "causal": causal, "policy": policy}
    if node := fx_node(assign_tiles, q_offsets, kv_offsets, **counts, **options):
        return node[0]
    required = {"q_offsets": q_offsets} if q_lens is None else {}
    check_are_tensors(required, dict(zip(("q_offsets", "kv_offsets", "q_lens", "kv_lens"), tensors, strict=True)))
    numbers = [integer_or_symbol(name, count, least=int(name != "max_tokens")) for name, count in counts.items()]
    return TileAssignment(*_ASSIGN_TILES(*tensors, *numbers, causal, policy))


def _describe(*flat: Any) -> AssignProblem:
    q_offsets, kv_offsets, q_lens, kv_lens, max_tokens, num_heads, tile_size, num_buckets, causal, policy = flat
    if q_offsets is None and q_lens is not None:
        batch, device = check_tensor("q_lens", q_lens, INDEX_DTYPES, None, ("batch",)).shape[0], q_lens.device
    else:
        device = check_tensor("q_offsets", q_offsets, INDEX_DTYPES).device
        batch = count_requests("q_offsets", q_offsets, device)
    problem = AssignProblem(
        q=_length_source("q", q_offsets, q_lens, batch, device),
        kv=_length_source("kv", kv_offsets, kv_lens, batch, device),
        batch=batch,
        max_tokens=integer("max_tokens", max_tokens, least=0, most=MAX_COUNT),
        num_heads=integer("num_heads", num_heads, least=1, most=MAX_COUNT),
        tile_size=integer("tile_size", tile_size, least=1, most=MAX_COUNT),
        num_buckets=integer("num_buckets", num_buckets, least=1, most=MAX_COUNT),
        causal=causal,
        greedy=policy == "greedy",
    )
    if problem.capacity > MAX_COUNT:
        raise ValueError(
            f"max_tokens={max_tokens}, num_heads={num_heads} and tile_size={tile_size} allow {problem.capacity} tiles; "
            f"there must be at most {MAX_COUNT}"
        )
    return problem


def _run(*flat: Any) -> TileAssignment:
    problem = _describe(*flat)
    device = problem.q.values.device
    if audit_wanted(device):
        _audit(problem)
    return _assign(problem, device)


def _fake(*flat: Any) -> tuple[Tensor, ...]:
    q_offsets, _, q_lens, _, max_tokens, num_heads, tile_size, num_buckets, _, _ = flat
    source = q_offsets if q_lens is None else q_lens
    with without_guards(source):
        _describe(*flat)
    batch = source.shape[0] - 1 if q_lens is None else source.shape[0]
    capacity = most_tiles(batch, max_tokens, num_heads, tile_size, torch.sym_min)
    return tuple(source.new_empty(size, dtype=torch.int32) for size in (num_buckets + 1, capacity, capacity, capacity))


def _length_source(
    side: str, offsets: Tensor | None, lens: Tensor | None, batch: int, device: torch.device
) -> LengthSource:
    if offsets is not None:
        check_offsets(f"{side}_offsets", offsets, batch, device)
    if lens is not None:
        check_lengths(f"{side}_lens", lens, batch, device)
        return LengthSource(f"{side}_lens", lens, is_offsets=False)
    if offsets is None:
        raise TypeError(f"{side}_offsets is None; it must be a torch.Tensor unless {side}_lens is given")
    return LengthSource(f"{side}_offsets", offsets, is_offsets=True)


def _audit(problem: AssignProblem) -> None:
    for source in (problem.q, problem.kv):
        for index, length in enumerate(source.read()):
            if not 0 <= length <= INT32_MAX:
                entry = f"{index}:{index + 2}" if source.is_offsets else index
                raise ValueError(
                    f"{source.name}[{entry}] gives request {index} a length of {length}; "
                    f"it must be from 0 to {INT32_MAX}"
                )
    if (tokens := sum(problem.q.read())) > problem.max_tokens:
        most = problem.max_tokens
        raise ValueError(f"{problem.q.name} holds {tokens} query rows; it may hold at most max_tokens={most}")


def _assign(problem: AssignProblem, device: torch.device) -> TileAssignment:
    hardware = device_hardware(device)
    if hardware.is_gpu and not hardware.has_triton:
        raise UnsupportedError(f"the metadata is on {device}, where assign_tiles needs Triton, which is not installed")
    sizes = (problem.num_buckets + 1, problem.capacity, problem.capacity, problem.capacity)
    result = TileAssignment(*(torch.empty(size, dtype=torch.int32, device=device) for size in sizes))
    if problem.capacity == 0 or device.type == "meta":
        result.work_indptr.zero_()
    elif hardware.is_gpu or hardware is INTERPRETER:
        from rapt.schedule.assign.launch import assign_on_device  # imports Triton

        assign_on_device(problem, result, hardware)
    else:
        assign_on_host(problem, result)
    return result


# Integers have no gradient, so PyTorch's own kind of operator will do.
_ASSIGN_TILES = torch.library.custom_op(
    "rapt::assign_tiles",
    lambda *flat: tuple(_run(*flat)),
    mutates_args=(),
    schema="(Tensor? q_offsets, Tensor? kv_offsets, Tensor? q_lens, Tensor? kv_lens, SymInt max_tokens, "
    "SymInt num_heads, SymInt tile_size, SymInt num_buckets, bool causal, str policy) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
)
_ASSIGN_TILES.register_fake(_fake)
