"""The public kernels that write in place. Each reads nothing on the host and has no backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, get_type_hints

from torch import Tensor

from rapt.dispatch.registry import Registry
from rapt.ops import registries
from rapt.ops.operation import Operation
from rapt.ops.runner import Call, writing
from rapt.problem.dsv4.audit import audit_row_write, audit_state_update, audit_translate, audit_window_write
from rapt.problem.dsv4.describe import (
    describe_row_write,
    describe_state_update,
    describe_translate,
    describe_window_write,
)
from rapt.problem.memory import check_writable
from rapt.problem.options import Options


def csa_translate_pack(
    *,
    topk_local: Tensor,
    block_tables: Tensor,
    positions: Tensor,
    kv_indptr_csa: Tensor,
    batch_id_per_token: Tensor,
    skip_prefix_len_per_token: Tensor | None = None,
    kv_indices_csa: Tensor,
    swa_pages: int,
    csa_block_capacity: int,
    window_size: int = 0,
    pipeline: str | None = None,
) -> None:
    """Writes the pool row of each selected entry to the head of its token's slice of kv_indices_csa.

    Entry e becomes `swa_pages + block_tables[b, e // capacity] * capacity + e % capacity`. A negative entry or block
    becomes -1. The slice's tail, which holds the window's rows, is left as it is.

    Args:
        topk_local: [tokens, index_topk]: each token's entries. Those that its slice has no room for are not used.
        block_tables: [batch, max_blocks]. An entry past the table takes the last column.
        positions: [at least tokens].
        kv_indptr_csa: [at least tokens + 1]: the bounds of the slices.
        batch_id_per_token: [at least tokens]. A negative one marks padding, for which nothing is written.
        skip_prefix_len_per_token: [at least tokens]: the length of each slice's tail.
        kv_indices_csa: The flat output.
        swa_pages: The pool's first row of entries.
        csa_block_capacity: The entries of a block.
        window_size: If positive, the tail is min(position + 1, window_size) long, whatever the tensor says.
        pipeline: Forces "portable" or "torch".
    """
    tensors = topk_local, block_tables, positions, kv_indptr_csa, batch_id_per_token, skip_prefix_len_per_token
    _TRANSLATE((*tensors, kv_indices_csa, swa_pages, csa_block_capacity, window_size), {"pipeline": pipeline})


def swa_write(
    *,
    kv: Tensor,
    positions: Tensor,
    cu_seqlens_q: Tensor,
    state_slot_per_seq: Tensor,
    swa_kv: Tensor,
    cache_size: int,
    write_per_batch: int,
    pipeline: str | None = None,
) -> None:
    """Copies each sequence's last rows of kv to `swa_kv[slot, position % cache_size]`.

    A row is dropped if its position is negative or its slot is not in swa_kv.

    Args:
        kv: [tokens, dim], already normalised and rotated.
        positions: [at least tokens].
        cu_seqlens_q: [at least batch + 1]: where each sequence's tokens lie in kv.
        state_slot_per_seq: [batch].
        swa_kv: The rings, [slots, cache_size, dim], in kv's dtype.
        cache_size: The rows of a ring.
        write_per_batch: The most rows to copy of one sequence, from 1 to cache_size.
        pipeline: Forces "portable" or "torch".
    """
    arguments = kv, positions, cu_seqlens_q, state_slot_per_seq, swa_kv, cache_size, write_per_batch
    _WRITE_WINDOW(arguments, {"pipeline": pipeline})


def update_compressor_states(
    *,
    kv: Tensor,
    score: Tensor,
    ape: Tensor,
    kv_state: Tensor,
    score_state: Tensor,
    write_plan: Tensor,
    state_slot_mapping: Tensor,
    ratio: int,
    overlap: bool,
    pipeline: str | None = None,
) -> None:
    """Stores each planned token's kv, and its score plus `ape[position % ratio]`, at `[slot, position % size]`.

    Args:
        kv: [tokens, width].
        score: [tokens, width], without the position bias.
        ape: The position bias, [ratio, width].
        kv_state: fp32 [slots, size, width]. The size is at least ratio, or twice that with overlap.
        score_state: Likewise.
        write_plan: [rows, 4], each (token, sequence, position, anything). A row with a negative position is skipped,
            and so is one whose token, sequence or slot is out of range. No two rows may have one destination.
        state_slot_mapping: [batch]: each sequence's slot.
        ratio: The tokens between entries.
        overlap: Whether an entry also pools the group of tokens before its own.
        pipeline: Forces "portable" or "torch".
    """
    arguments = kv, score, ape, kv_state, score_state, write_plan, state_slot_mapping, ratio, overlap
    _UPDATE_STATES(arguments, {"pipeline": pipeline})


def write_rows(rows: Tensor, kv: Tensor, slots: Tensor, *, kv_format: str, pipeline: str | None = None) -> None:
    """Quantises rows into a pool that `rapt.sparse_attention` and FlashMLA read.

    Each group's scale is the least power of two that brings it within e4m3's range. Infinity is stored as NaN there.
    A finite value is never rounded past the largest of its dtype.

    Args:
        rows: [tokens, 576 or 512]; fp16, bf16 or fp32.
        kv: uint8 [pages, page_size, 656 or 584], with contiguous pages.
        slots: [tokens]: page * page_size + row, each at most once. One that is negative or past the pool is skipped.
        kv_format: "dsv32" or "dsv4".
        pipeline: Forces "portable" or "torch".
    """
    _WRITE_ROWS((rows, kv, slots, kv_format), {"pipeline": pipeline})


def _declare(
    name: str,
    describe: Callable[..., Any],
    audit: Callable[[Any], None],
    registry: Registry,
    written: tuple[str, ...],
    needed: tuple[str, ...],
) -> Operation:
    """Its arguments are those of `describe`. There is nothing to do if one of `written` or `needed` is empty."""
    fields = [(field, hint) for field, hint in get_type_hints(describe).items() if field != "return"]

    def described(arguments: Any, options: Options) -> Call:
        call, named = describe(*arguments), arguments._asdict()
        for field in reversed(written):  # of two that overlap, the later is named
            check_writable(field, named[field], {other: value for other, value in named.items() if other != field})
        is_empty = not all(named[field].numel() for field in (*written, *needed))
        return Call(call, named, writing(*map(named.get, written), is_empty=is_empty), partial(audit, call))

    record = NamedTuple(name, fields)  # type: ignore[misc]
    return Operation(name, record, described, registry, results=0, options=("pipeline",), written=written)


_TRANSLATE = _declare(
    "csa_translate_pack",
    describe_translate,
    audit_translate,
    registries.TRANSLATE,
    written=("kv_indices_csa",),
    needed=("topk_local", "block_tables"),
)
_WRITE_WINDOW = _declare(
    "swa_write",
    describe_window_write,
    audit_window_write,
    registries.WRITE_WINDOW,
    written=("swa_kv",),
    needed=("kv", "state_slot_per_seq"),
)
_UPDATE_STATES = _declare(
    "update_compressor_states",
    describe_state_update,
    audit_state_update,
    registries.UPDATE_STATES,
    written=("kv_state", "score_state"),
    needed=("kv", "write_plan", "state_slot_mapping"),
)
_WRITE_ROWS = _declare(
    "write_rows", describe_row_write, audit_row_write, registries.WRITE_ROWS, written=("kv",), needed=("rows",)
)
