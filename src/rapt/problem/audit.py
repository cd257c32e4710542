"""RAPT_CHECK=1: reads a call's metadata back from the device and names the first bad entry.

Without it, a request that does not fit its storage gets NaN, and other bad metadata is clamped where it is used: the
result means nothing, but no memory outside the call's tensors is touched.
"""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from rapt.problem.append import Append, SlotWrite
from rapt.problem.hardware import is_capturing
from rapt.problem.spec import Lengths, Problem, Window
from rapt.problem.step import Step


def audit_wanted(device: torch.device) -> bool:
    if os.environ.get("RAPT_CHECK", "") in ("", "0") or device.type == "meta":
        return False
    # Synchronising would end a graph capture with an error.
    return not is_capturing(device)


def audit_attention(problem: Problem, lengths: Lengths) -> None:
    _audit_rows("q", lengths.q_offsets, lengths.q_lens, problem.q_rows)
    _audit_rows("kv", lengths.kv_offsets, lengths.kv_lens, problem.kv_rows)


def audit_paged(problem: Problem, step: Step, pages: int) -> None:
    """`pages` is the size of the pool."""
    q_lens, kv_lens = _audit_step(step.q_offsets, step.kv_lens, problem.q_rows, problem.kv_rows)
    if problem.tree_width:
        _refuse_first(
            q_lens > problem.tree_width,
            lambda i: (
                f"q_offsets[{i}:{i + 2}] gives request {i} {q_lens[i]} new tokens; "
                f"it may have at most {problem.tree_width}, the columns of tree_mask"
            ),
        )
    if step.tree_positions is not None:
        _audit_positions(step.tree_positions, 0 if step.q_offsets is None else int(step.q_offsets[0]), q_lens, kv_lens)
    _audit_pages(step.page_table, *_keys_read(problem.window, q_lens, kv_lens), problem.page_size, pages)


def _audit_positions(positions: Tensor, first_row: int, q_lens: Tensor, kv_lens: Tensor) -> None:
    first, end = (bound.repeat_interleave(q_lens) for bound in (kv_lens - q_lens, kv_lens))
    own = positions.to("cpu", torch.int64)[first_row : first_row + len(end)]
    _refuse_first(
        (end > 0) & ((own < first) | (own >= end)),
        lambda i: (
            f"tree_positions[{first_row + i}] is {own[i]}; it must be from {first[i]} to {end[i] - 1}: "
            "the request's older keys plus the token's depth"
        ),
    )


def audit_append(append: Append) -> None:
    rows, cache, _ = append.writes[0]
    pages, page_size = cache.shape[:2]
    capacity = append.page_table.shape[1] * page_size
    q_lens, kv_lens = _audit_step(append.q_offsets, append.kv_lens, rows.shape[0], capacity)
    # A length of 0 marks a padding request, whose tokens are meant to be dropped.
    _refuse_first(
        (kv_lens > 0) & (kv_lens < q_lens),
        lambda i: f"kv_lens[{i}] is {kv_lens[i]}; it must count the request's {q_lens[i]} new tokens too",
    )
    _audit_pages(append.page_table, (kv_lens - q_lens).clamp(min=0), kv_lens, page_size, pages)


def audit_slots(write: SlotWrite) -> None:
    slots, (pages, page_size) = write.slots.to("cpu", torch.int64), write.writes[0].cache.shape[:2]
    _refuse_first(
        slots >= pages * page_size,
        lambda i: f"slots[{i}] is {slots[i]}; it must be negative, or below the cache's {pages * page_size} rows",
    )


def audit_csr(indptr: Tensor, last_page_len: Tensor, entries: int, page_size: int, max_pages: int) -> None:
    counts = _audit_offsets("indptr", indptr, entries, "entries of indices")
    _refuse_first(
        counts > max_pages,
        lambda i: f"indptr[{i}:{i + 2}] gives request {i} {counts[i]} pages; it may have at most max_pages={max_pages}",
    )
    _audit_range("last_page_len", last_page_len, page_size, "the page size")


def audit_sparse(indices: Tensor, offsets: Tensor | None, rows: int) -> None:
    """Only the entries that some token's list holds count."""
    host = indices.to("cpu", torch.int64)
    bad = (host < -1) | (host >= rows)
    if offsets is not None:
        _audit_offsets("offsets", offsets, len(host), "entries of indices")
        bad[: int(offsets[0])] = bad[int(offsets[-1]) :] = False
    _refuse_first(
        bad, lambda *at: f"indices{list(at)} is {host[at]}; it must be -1, or at least 0 and below the {rows} rows"
    )


def _refuse_first(bad: Tensor, message: Callable[..., str]) -> None:
    if bad.any():
        raise ValueError(message(*bad.nonzero()[0].tolist()))


def _audit_range(name: str, values: Tensor, limit: Tensor | int, meaning: str) -> Tensor:
    host = values.to("cpu", torch.int64)
    limits = torch.as_tensor(limit, device="cpu").expand_as(host)
    _refuse_first(
        (host < 0) | (host > limits), lambda i: f"{name}[{i}] is {host[i]}; it must be from 0 to {limits[i]}, {meaning}"
    )
    return host


def _audit_offsets(name: str, offsets: Tensor, stored: int, unit: str) -> Tensor:
    """Returns the size of each request's slot."""
    host = _audit_range(name, offsets, stored, f"the number of {unit}")
    slots = host.diff()
    _refuse_first(
        slots < 0,
        lambda i: f"{name}[{i + 1}] is {host[i + 1]}, below {name}[{i}] = {host[i]}; it must not go backwards",
    )
    return slots


def _audit_rows(side: str, offsets: Tensor | None, lens: Tensor | None, stored: int) -> None:
    slots = stored if offsets is None else _audit_offsets(f"{side}_offsets", offsets, stored, "stored tokens")
    if lens is not None:
        _audit_range(f"{side}_lens", lens, slots, "the tokens stored for that request")


def _audit_step(q_offsets: Tensor | None, kv_lens: Tensor, tokens: int, capacity: int) -> tuple[Tensor, Tensor]:
    """Returns each request's new tokens and keys."""
    keys = _audit_range("kv_lens", kv_lens, capacity, "the keys that a row of page_table holds")
    if q_offsets is None:
        return (torch.arange(len(keys), device="cpu") < tokens).long(), keys
    return _audit_offsets("q_offsets", q_offsets, tokens, "stored tokens"), keys


def _keys_read(window: Window, q_lens: Tensor, kv_lens: Tensor) -> tuple[Tensor, Tensor]:
    """For each request, the range of keys that at least one of its rows sees."""
    shift = torch.zeros_like(kv_lens) if window.top_left else kv_lens - q_lens
    first = torch.zeros_like(kv_lens) if window.left is None else (shift - window.left).clamp(min=0)
    end = kv_lens if window.right is None else torch.minimum(kv_lens, q_lens + shift + window.right)
    return first, torch.where(q_lens > 0, end, first)


def _audit_pages(page_table: Tensor, first: Tensor, end: Tensor, page_size: int, pages: int) -> None:
    """Only the entries that hold keys from `first` to `end` count: engines leave anything in the others."""
    table = page_table.to("cpu", torch.int64)
    starts = torch.arange(table.shape[1], device="cpu") * page_size
    used = torch.maximum(starts, first[:, None]) < torch.minimum(starts + page_size, end[:, None])
    _refuse_first(
        used & ((table < 0) | (table >= pages)),
        lambda i, j: (
            f"page_table[{i}, {j}] is {table[i, j]}; it must be at least 0 and below the cache's {pages} pages"
        ),
    )
