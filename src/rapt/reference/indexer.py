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
        keys = _keys(call, request, longest)
        for some in tokens.split(max(1, PRODUCTS_AT_ONCE // (longest * call.q.shape[1]))):
            with torch.autocast(out.device.type, enabled=False):
                products = (call.q[some].float() @ keys.T).relu_()
            out[some, :longest] = products.mul_(call.weights[some, :, None]).sum(1)


def _keys(call: Indexing, request: int, entries: int) -> Tensor:
    pool = call.key_pool
    blocks = call.block_tables[request, : ceil_div(entries, pool.shape[1])]
    in_pool = (blocks >= 0) & (blocks < len(pool))
    keys = pool.new_zeros((len(blocks), *pool.shape[1:]))
    keys[in_pool] = pool[blocks[in_pool]]
    return keys.flatten(0, 1)[:entries].float()
