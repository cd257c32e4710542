"""Cuts an attention call into tiles of bounded size: some requests, and the same few query rows of each."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rapt.problem import eight_bit
from rapt.problem.spec import Addressing, Lengths, Problem, Window
from rapt.reference.rows import Spans, clamped_spans

TILE_ROWS = 128
BLOCK_KEYS = 512
# Short requests share a tile up to this many fp32 elements, so that a large batch does not cost a Python loop.
SHARED_TILE_ELEMENTS = 1 << 20


class Tile(NamedTuple):
    requests: Tensor  # [requests]
    rows: range  # counted from each request's first
    queries: Spans  # of these requests
    keys: Spans
    real: Tensor  # [requests, rows]: false past a request's last row
    diagonal: Tensor  # [requests, rows]: the key that each row is aligned with
    first_key: Tensor  # [requests, rows]: a row's window is first_key <= key < end_key
    end_key: Tensor


def tiles(problem: Problem, lengths: Lengths, device: torch.device) -> Iterator[Tile]:
    queries = _query_spans(problem, lengths, device)
    keys = clamped_spans(lengths.kv_offsets, lengths.kv_lens, problem.batch, problem.kv_rows, device)
    # A matrix product's rounding may depend on its shape, so an invariant call gives every row the same shapes.
    tile_rows = 1 if problem.invariant else TILE_ROWS
    for requests, longest in _request_groups(problem, queries, keys):
        for row in range(0, longest, tile_rows):
            rows = range(row, min(row + tile_rows, longest))
            yield _tile(problem.window, requests, rows, queries.of(requests), keys.of(requests))


def key_blocks(problem: Problem, tile: Tile) -> Iterator[range]:
    """Blocks that cover every key the tile sees. An invariant or 8-bit call's may pass the last stored key."""
    first, end = 0, problem.kv_rows
    if tile.real.is_cpu:
        sees_keys = tile.first_key < tile.end_key
        first = int(tile.first_key.where(sees_keys, end).min())
        end = int(tile.end_key.where(sees_keys, 0).max())
    if problem.is_eight_bit:
        first, end = first - first % eight_bit.BLOCK_KEYS, end + -end % eight_bit.BLOCK_KEYS if first < end else 0
    if problem.invariant:
        return (range(key, key + BLOCK_KEYS) for key in range(first - first % BLOCK_KEYS, end, BLOCK_KEYS))
    return (range(key, min(key + BLOCK_KEYS, end)) for key in range(first, end, BLOCK_KEYS))


def seen_keys(window: Window, tile: Tile) -> tuple[Tensor, Tensor]:
    """[requests, 1] each: the first and the end of the keys that lie in the window of any of a request's rows."""
    q_len, kv_len = tile.queries.length[:, None], tile.keys.length[:, None]
    shift = torch.zeros_like(q_len) if window.top_left else kv_len - q_len
    first = torch.zeros_like(shift) if window.left is None else (shift - window.left).clamp(min=0)
    return first, kv_len if window.right is None else torch.minimum(shift + q_len + window.right, kv_len)


def _query_spans(problem: Problem, lengths: Lengths, device: torch.device) -> Spans:
    if problem.addressing is Addressing.PAGED and lengths.q_offsets is None:
        start = torch.arange(problem.batch, device=device)
        return Spans(start, torch.ones_like(start), start < 0)
    return clamped_spans(lengths.q_offsets, lengths.q_lens, problem.batch, problem.q_rows, device)


def _tile(window: Window, requests: Tensor, rows: range, queries: Spans, keys: Spans) -> Tile:
    row = torch.arange(rows.start, rows.stop, device=requests.device)
    q_len, kv_len = queries.length[:, None], keys.length[:, None]
    real = row < q_len
    diagonal = row.expand_as(real) if window.top_left else row + kv_len - q_len
    leftmost = diagonal - row if window.of_tree else diagonal
    first_key = torch.zeros_like(diagonal) if window.left is None else (leftmost - window.left).clamp(min=0)
    end_key = kv_len if window.right is None else torch.minimum(diagonal + window.right + 1, kv_len)
    return Tile(requests, rows, queries, keys, real, diagonal, first_key, torch.where(real, end_key, 0))


def _request_groups(problem: Problem, queries: Spans, keys: Spans) -> Iterator[tuple[Tensor, int]]:
    """Requests that share tiles, with a bound on their query rows. Lengths are read only where that is free."""
    if queries.length.is_cpu:
        sizes = list(zip(queries.length.tolist(), keys.length.tolist(), strict=True))
        order = sorted((request for request, size in enumerate(sizes) if size[0]), key=sizes.__getitem__)
        sizes = [sizes[request] for request in order]
        requests = torch.tensor(order, dtype=torch.int64, device="cpu")
    else:
        sizes = [(problem.longest_query, problem.kv_rows)] * problem.batch
        requests = torch.arange(problem.batch, device=queries.length.device)

    first = most_rows = most_keys = 0
    for index, (q_len, kv_len) in enumerate(sizes):
        shared = (index + 1 - first) * _elements(problem, max(most_rows, q_len), max(most_keys, kv_len))
        if index > first and (problem.invariant or shared > SHARED_TILE_ELEMENTS):
            yield requests[first:index], most_rows
            first, most_rows, most_keys = index, 0, 0
        most_rows, most_keys = max(most_rows, q_len), max(most_keys, kv_len)
    if sizes:
        yield requests[first:], most_rows


def _elements(problem: Problem, rows: int, keys: int) -> int:
    width = problem.dim + problem.v_dim
    return rows * problem.heads * (keys + width) + keys * problem.kv_heads * width
