"""The public call: checks the arguments and allocates the result."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rapt.ops.operation import Operation
from rapt.ops.runner import Call, Results
from rapt.problem.options import Options
from rapt.problem.scalars import check_choice, check_flag, integer, integer_or_symbol
from rapt.problem.spec import INT32_MAX
from rapt.problem.tensors import INDEX_DTYPES, check_lengths, check_offsets, check_tensor, count_requests
from rapt.schedule.assign.records import AssignProblem, LengthSource, TileAssignment, most_tiles
from rapt.schedule.assign.registry import ASSIGN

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
    check_flag("causal", causal)
    check_choice("policy", policy, ("parallel", "greedy"))
    tensors = q_offsets if q_lens is None else q_lens, q_offsets, kv_offsets, q_lens, kv_lens
    arguments = *tensors, max_tokens, num_heads, tile_size, num_buckets, causal, policy == "greedy"
    work_indptr, tiles, heads, batches = _ASSIGN_TILES(arguments, {})  # a proxy of `torch.fx` takes no star
    return TileAssignment(work_indptr, tiles, heads, batches)


class _Arguments(NamedTuple):
    q_lens_or_offsets: Tensor  # an operation is led by a tensor, and any of the next four may be None
    q_offsets: Tensor | None
    kv_offsets: Tensor | None
    q_lens: Tensor | None
    kv_lens: Tensor | None
    max_tokens: int
    num_heads: int
    tile_size: int
    num_buckets: int
    causal: bool
    greedy: bool


def _describe(arguments: _Arguments, options: Options) -> Call:
    _, q_offsets, kv_offsets, q_lens, kv_lens, max_tokens, num_heads, tile_size, num_buckets, causal, greedy = arguments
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
        greedy=greedy,
    )
    if problem.capacity > MAX_COUNT:
        raise ValueError(
            f"max_tokens={max_tokens}, num_heads={num_heads} and tile_size={tile_size} allow {problem.capacity} tiles; "
            f"there must be at most {MAX_COUNT}"
        )

    def operands(*results: Tensor) -> TileAssignment | None:
        if problem.capacity:
            return TileAssignment(*results)
        results[0].zero_()
        return None

    return Call(problem, arguments._asdict(), operands, lambda: _audit(problem))


def _allocate(arguments: _Arguments, options: Options) -> Results:
    lead, names = arguments.q_lens_or_offsets, ("max_tokens", "num_heads", "tile_size", "num_buckets")
    tokens, heads, tile_size, buckets = (integer_or_symbol(name, getattr(arguments, name), least=0) for name in names)
    batch = lead.shape[0] - 1 if arguments.q_lens is None else lead.shape[0]
    capacity = most_tiles(batch, tokens, heads, tile_size, torch.sym_min)
    return tuple(lead.new_empty(size, dtype=torch.int32) for size in (buckets + 1, capacity, capacity, capacity))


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


_ASSIGN_TILES = Operation("assign_tiles", _Arguments, _describe, ASSIGN, _allocate, results=4, options=())
