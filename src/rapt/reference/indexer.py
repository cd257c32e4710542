"""The indexer's scores in PyTorch."""

import torch
from torch import Tensor

from rapt.problem.arithmetic import ceil_div
from rapt.problem.indexer import Indexing

# Bounds the [tokens, heads, entries] products that are held at once.
PRODUCTS_AT_ONCE = 1 << 24


def token_lengths(call: Indexing) -> Tensor:
    owned = (call.batch_ids >= 0) & (call.batch_ids < call.block_tables.shape[0])
    return call.visible.clamp(0, call.reach).masked_fill(~owned, 0)


def indexer_scores(call: Indexing, out: Tensor, out_lengths: Tensor | None = None) -> None:
    lengths = token_lengths(call)
    if out_lengths is not None:
        out_lengths.copy_(lengths)
    for request in call.batch_ids[lengths > 0].unique().tolist():
        tokens = (call.batch_ids == request).nonzero()[:, 0]
        longest = int(lengths[tokens].max())
        keys = _entries(call, call.key_pool, request, longest)
        scales = 1.0 if call.key_scales is None else _entries(call, call.key_scales, request, longest)
        for some in tokens.split(max(1, PRODUCTS_AT_ONCE // (longest * call.q.shape[1]))):
            with torch.autocast(out.device.type, enabled=False):
                products = (call.q[some].float() @ keys.T).relu_()
            out[some, :longest] = products.mul_(call.weights[some, :, None]).sum(1) * scales


def _entries(call: Indexing, pool: Tensor, request: int, entries: int) -> Tensor:
    """A request's first keys or scales, in fp32."""
    blocks = call.block_tables[request, : ceil_div(entries, pool.shape[1])]
    in_pool = (blocks >= 0) & (blocks < len(pool))
    read = pool.new_zeros((len(blocks), *pool.shape[1:]), dtype=torch.float32)
    read[in_pool] = pool[blocks[in_pool]].float()
    return read.flatten(0, 1)[:entries]
