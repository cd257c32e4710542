"""Every public call as a function of tensors alone, with inputs in two sizes, for PyTorch's tracers."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import rapt

SIZES = (
    {"batch": 3, "queries": 7, "keys": 11, "pages": 26, "width": 5},
    {"batch": 6, "queries": 19, "keys": 13, "pages": 60, "width": 9},
)
PAGE = 4


class Case(NamedTuple):
    """`axes` has a tuple for each input: a number is a fixed size, and a name is one of `SIZES`, with any "+1"."""

    fn: Callable
    axes: tuple
    fills: tuple  # for each input, a function of its shape and the sizes
    differentiable: bool = True

    def inputs(self, which=0, device="cpu"):
        sizes = SIZES[which] | {f"{name}+1": size + 1 for name, size in SIZES[which].items()}
        shapes = [[sizes.get(axis, axis) for axis in axes] for axes in self.axes]
        return tuple(fill(shape, sizes).to(device) for fill, shape in zip(self.fills, shapes, strict=True))

    def dynamic_shapes(self):
        dims = {name: torch.export.Dim(name) for name in SIZES[0]}
        dims |= {f"{name}+1": dim + 1 for name, dim in dims.items()}
        return (tuple({i: dims[axis] for i, axis in enumerate(axes) if axis in dims} for axes in self.axes),)


class Module(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *inputs):
        return self.fn(*inputs)


def normal(shape, sizes):
    return torch.randn(shape)


def flags(shape, sizes):
    return torch.rand(shape) < 0.7


def below(name, least=0):
    return lambda shape, sizes: torch.randint(least, sizes.get(name, name), shape, dtype=torch.int32)


def offsets(name):
    return lambda shape, sizes: torch.linspace(0, sizes[name], shape[0]).int()


def table(shape, sizes):
    return torch.randperm(sizes["pages"])[: shape[0] * shape[1]].view(shape).int()


def cached(shape, sizes):
    return torch.randint(4, sizes["width"] * PAGE, shape, dtype=torch.int32)


def dense(q, k, v, kv_lens, bias, mask, sinks):
    return rapt.attention(q, k, v, kv_lens=kv_lens, bias=bias, mask=mask, sinks=sinks, causal=True, return_lse=True)


def into(q, k):
    out = torch.empty_like(q)
    rapt.attention(q, k, k, out=out, alibi_slopes=rapt.alibi_slopes(4, device=q.device))
    return (out,)


def varlen(q, k, v, q_offsets, kv_offsets):
    return (rapt.varlen_attention(q, k, v, q_offsets, kv_offsets, window=(3, 1), softcap=5.0),)


def packed(qkv):
    return (rapt.packed_attention(qkv, layout="sb3hd", causal=True),)


def sparse(q, kv, indices):
    return rapt.sparse_attention(q, kv, indices, v_dim=8, return_lse=True)


def merge(first, second, first_lse, second_lse):
    return rapt.merge([first, second], [first_lse, second_lse])


def serving(q, k, k_cache, v_cache, page_table, kv_lens, q_offsets):
    k_cache, v_cache = k_cache.clone(), v_cache.clone()
    rapt.append_kv(k, -k, k_cache, v_cache, page_table, kv_lens, q_offsets=q_offsets)
    return rapt.paged_attention(q, k_cache, v_cache, page_table, kv_lens, q_offsets=q_offsets, causal=True), v_cache


def decode(q, k_cache, page_table, kv_lens):
    return rapt.paged_attention(q, k_cache, k_cache, page_table, kv_lens, return_lse=True)


def csr(indptr, indices, last_page_len):
    return rapt.page_table_from_csr(indptr, indices, last_page_len, page_size=PAGE)


def assign(q_offsets, kv_lens):
    sizes = {"max_tokens": 40, "num_heads": 2, "tile_size": 2, "num_buckets": 3}
    result = rapt.schedule.assign_tiles(q_offsets, None, kv_lens=kv_lens, **sizes)
    return result.work_indptr, result.tiles, result.heads, result.batches


Q, K = ("batch", "queries", 4, 16), ("batch", "keys", 2, 16)
TOKENS, NEW, CACHE = ("queries", 4, 16), ("queries", 2, 16), ("pages", PAGE, 2, 16)
LENS, OFFSETS, TABLE = ("batch",), ("batch+1",), ("batch", "width")
CASES = {
    "dense": Case(
        dense,
        (Q, K, K, LENS, (4, "queries", "keys"), ("batch", 1, 1, "keys"), (4,)),
        (normal, normal, normal, below("keys"), normal, flags, normal),
    ),
    "into": Case(into, (Q, K), (normal, normal), differentiable=False),
    "varlen": Case(
        varlen, (TOKENS, K[1:], K[1:], OFFSETS, OFFSETS), (normal, normal, normal, offsets("queries"), offsets("keys"))
    ),
    "packed": Case(packed, (("queries", "batch", 3, 2, 16),), (normal,)),
    "sparse": Case(sparse, (TOKENS, ("keys", 16), ("queries", "width")), (normal, normal, below("keys", -1))),
    "merge": Case(merge, (Q, Q, Q[:-1], Q[:-1]), (normal,) * 4),
    "serving": Case(
        serving,
        (TOKENS, NEW, CACHE, CACHE, TABLE, LENS, OFFSETS),
        (normal, normal, normal, normal, table, cached, offsets("queries")),
        differentiable=False,
    ),
    "decode": Case(decode, (("batch", 4, 16), CACHE, TABLE, LENS), (normal, normal, table, cached), False),
    "csr": Case(csr, (OFFSETS, ("pages",), LENS), (offsets("pages"), below("pages"), below(PAGE, 1)), False),
    "assign": Case(assign, (OFFSETS, LENS), (offsets("queries"), below("keys")), False),
}
