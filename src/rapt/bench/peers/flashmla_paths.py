"""FlashMLA, as its authors and as vLLM build it. Both are optional, and have one interface."""

from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rapt.bench.contenders import Contender
from rapt.bench.inputs import Inputs
from rapt.bench.peers.optional import import_peer
from rapt.problem.errors import UnsupportedError

# Each peer's module and product.
BUILDS = {
    "flashmla": ("flash_mla", "FlashMLA"),
    "vllm-flashmla": ("vllm.third_party.flashmla.flash_mla_interface", "vLLM"),
}
SPARSE_HEAD_MULTIPLE = 64
SPARSE_ROW_MULTIPLE = 128


def latent(inputs: Inputs, build: str) -> Contender:
    """Its dense decode kernel. The first call, which is not timed, fills in the scheduler metadata."""
    library, shape = import_peer(*BUILDS[build]), inputs.shape
    if len(set(shape.q_lens)) > 1:
        raise UnsupportedError("its requests must all have the same number of new tokens")
    plan = library.get_mla_metadata(inputs.kv_lens, shape.q_lens[0] * shape.heads // shape.kv_heads, shape.kv_heads)
    arguments = inputs.q.unflatten(0, (shape.batch, -1)), inputs.k, inputs.page_table, inputs.kv_lens, shape.v_dim
    causal = shape.causal and not shape.is_decode
    run = partial(library.flash_mla_with_kvcache, *arguments, *plan, softmax_scale=shape.dim**-0.5, causal=causal)
    return Contender(run, unpack=itemgetter(0))


def sparse(q: Tensor, kv: Tensor, indices: Tensor, v_dim: int, build: str) -> Contender:
    """Its sparse kernel over 16-bit rows. Heads and lists are padded to its sizes beforehand; -1 ends a list."""
    library, (_, heads, dim) = import_peer(*BUILDS[build]), q.shape
    q = pad(q, (0, 0, 0, -heads % SPARSE_HEAD_MULTIPLE))
    indices = pad(indices, (0, -indices.shape[1] % SPARSE_ROW_MULTIPLE), value=-1)
    options: dict[str, Any] = {}
    if (indices < 0).any():  # given the lengths, it skips the blocks that it would otherwise mask
        options["topk_length"] = (indices >= 0).sum(1, dtype=torch.int32)
    run = partial(library.flash_mla_sparse_fwd, q, kv[:, None], indices[:, None], dim**-0.5, v_dim, **options)
    return Contender(run, unpack=lambda result: result[0][:, :heads])


def fp8_decode(q: Tensor, kv: Tensor, indices: Tensor, v_dim: int, build: str) -> Contender:
    """Its sparse decode kernel, with a request for each token. The first call, which is not timed, makes its plan."""
    library, heads = import_peer(*BUILDS[build]), q.shape[1]
    q = pad(q, (0, 0, 0, -heads % SPARSE_HEAD_MULTIPLE))
    indices = pad(indices, (0, -indices.shape[1] % SPARSE_ROW_MULTIPLE), value=-1)
    arguments = q[:, None], kv[:, :, None], None, None, v_dim, *library.get_mla_metadata()
    run = partial(library.flash_mla_with_kvcache, *arguments, is_fp8_kvcache=True, indices=indices[:, None])
    return Contender(run, unpack=lambda result: result[0][:, 0, :heads])
