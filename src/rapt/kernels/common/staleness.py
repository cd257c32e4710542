"""Whether a work list was planned for the lengths that its batch has now.

The host cannot see a write by a graph's replay or by a user's kernel, so the planner notes the lengths that it read,
and the finishing kernel compares.
"""

import triton
import triton.language as tl

from rapt.kernels.common.arguments import reveal
from rapt.kernels.common.lengths import Batch, load_sequences
from rapt.kernels.common.mask import Sequence

_CHUNK = tl.constexpr(256)


@triton.jit
def note_lengths(planned_for: tl.tensor, batch: Batch, request: tl.tensor, sequence: Sequence) -> None:
    requests, words = reveal(batch.requests), (sequence.q_start, sequence.q_len, sequence.kv_len)
    for word in tl.static_range(len(words)):
        at = planned_for + tl.cast(requests, tl.int64) * word + request
        tl.store(at, words[word], (request < requests) & (tl.program_id(0) == 0))


@triton.jit
def _changes(planned_for: tl.tensor, batch: Batch, request: tl.tensor) -> tl.tensor:
    sequence = load_sequences(batch, request, MARK_OVERLONG=True)
    requests, words = reveal(batch.requests), (sequence.q_start, sequence.q_len, sequence.kv_len)
    bits = tl.zeros_like(request)
    for word in tl.static_range(len(words)):
        at = planned_for + tl.cast(requests, tl.int64) * word + request
        bits |= words[word] ^ tl.load(at, request < requests, 0)
    return (request < requests) & (bits != 0)


@triton.jit
def changed_requests(planned_for: tl.tensor, batch: Batch) -> tl.tensor:
    """A vector with a true entry if any request changed. The caller reduces it once its own loads are under way."""
    changed = _changes(planned_for, batch, tl.arange(0, _CHUNK))
    for first in range(_CHUNK, reveal(batch.requests), _CHUNK):
        changed |= _changes(planned_for, batch, first + tl.arange(0, _CHUNK))
    return changed
