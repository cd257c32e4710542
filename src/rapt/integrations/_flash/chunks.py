"""`attention_chunk`: a row sees only the keys in its own chunk of positions.

Each chunk that holds queries becomes a sequence of its own, a *piece*. A piece's last query and last key stand at the
same position, so causal masks and windows, which are aligned bottom right, mean in it what they meant in the whole.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rapt.integrations._overruns import with_overruns
from rapt.reference.rows import Spans


class Pieces(NamedTuple):
    """Vectors that end with at least one empty piece, so that starts serve as offsets."""

    sequence: Tensor
    first_row: Tensor  # among the packed queries
    q_lens: Tensor
    first_key: Tensor  # in the sequence
    kv_lens: Tensor


def cut(queries: Spans, kv_lens: Tensor, stored: Tensor | int, tokens: int, chunk: int) -> Pieces:
    """For at least one sequence. The pieces of one that overruns its queries or its `stored` keys overrun too.

    `tokens` bounds the sum of the query lengths, and so the number of pieces.
    """
    overruns = queries.is_cut | (kv_lens > stored)
    batch, kv_lens = len(kv_lens), kv_lens.long().clamp(min=0).clamp(max=stored)
    shifts = kv_lens - queries.length
    # Rows that stand before the first key share chunk -1, which has no keys.
    first, last = (shifts // chunk).clamp(min=-1), (kv_lens - 1) // chunk
    ends = torch.where(queries.length > 0, last - first + 1, 0).cumsum(0)

    piece = torch.arange(min(tokens, tokens // chunk + 2 * batch) + 1, device=kv_lens.device)
    # Spare pieces are the last sequence's chunks past its end.
    sequence = torch.searchsorted(ends[:-1], piece, right=True)
    number = piece + (last + 1 - ends)[sequence]
    keys, shift = kv_lens[sequence], shifts[sequence]
    first_key, end_key = (torch.minimum((edge * chunk).clamp(min=0), keys) for edge in (number, number + 1))
    first_row = torch.where(number < 0, 0, (first_key - shift).clamp(min=0))
    q_lens = end_key - shift - first_row
    piece_lens = with_overruns(end_key - first_key, overruns[sequence])
    return Pieces(sequence, queries.start[sequence] + first_row, q_lens, first_key, piece_lens)
