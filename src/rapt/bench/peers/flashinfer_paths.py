"""FlashInfer's paths, among which its users choose by hand. It is optional, and builds each on first use."""

from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.bench.contenders import Contender
from rapt.bench.inputs import Inputs, offsets, page_counts
from rapt.bench.peers.optional import import_peer
from rapt.bench.timing import Call

PLAN_SCRATCH_BYTES = 1 << 30
XQA_SCRATCH_BYTES = 256 << 20


class _Metadata(NamedTuple):
    """FlashInfer plans on the host, so all but the page numbers start there: it pays for no copy back."""

    q_offsets: Tensor
    page_offsets: Tensor
    pages: Tensor
    last_page_lens: Tensor
    kv_lens: Tensor


def _metadata(inputs: Inputs) -> _Metadata:
    shape, counts = inputs.shape, page_counts(inputs.shape)
    assert inputs.page_table is not None
    pages = torch.cat([row[:count] for row, count in zip(inputs.page_table, counts, strict=True)])
    kv_lens = torch.tensor(shape.kv_lens, dtype=torch.int32)
    return _Metadata(offsets(shape.q_lens), offsets(counts), pages, (kv_lens - 1) % shape.page_size + 1, kv_lens)


def _library() -> Any:
    return import_peer("flashinfer", "FlashInfer (pip install flashinfer-python)")


@cache
def _scratch(size: int, device: torch.device) -> Tensor:
    """Zeroed, as XQA's semaphores must be. The planned paths keep nothing in theirs between calls, so they share it."""
    return torch.zeros(size, dtype=torch.uint8, device=device)


def _dtypes(inputs: Inputs) -> dict[str, torch.dtype]:
    return {"q_data_type": inputs.q.dtype, "kv_data_type": inputs.k.dtype}


def _planned(plan: Call, run: Call) -> Contender:
    plan()
    return Contender(run, plan, plans_on_host=True)


def prefill(inputs: Inputs, backend: str) -> Contender:
    """Its own version of FlashAttention-2 or FlashAttention-3, over packed rows or over pages."""
    flashinfer, shape = _library(), inputs.shape
    scratch = _scratch(PLAN_SCRATCH_BYTES, inputs.q.device)
    sizes = shape.heads, shape.kv_heads, shape.dim
    options = {"causal": shape.causal, "logits_soft_cap": shape.softcap, **_dtypes(inputs)}
    if shape.window_left is not None:
        options["window_left"] = shape.window_left
    if shape.v_dim != shape.dim:
        options["head_dim_vo"] = shape.v_dim
    if inputs.page_table is None:
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(scratch, backend=backend)
        plan = partial(wrapper.plan, offsets(shape.q_lens), offsets(shape.kv_lens), *sizes, **options)
        return _planned(plan, partial(wrapper.run, *(x.flatten(0, -3) for x in (inputs.q, inputs.k, inputs.v))))
    batch = _metadata(inputs)
    pages = batch.page_offsets, batch.pages, batch.last_page_lens
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(scratch, backend=backend)
    plan = partial(wrapper.plan, batch.q_offsets, *pages, *sizes, shape.page_size, **options)
    return _planned(plan, partial(wrapper.run, inputs.q, (inputs.k, inputs.v)))


def mixed(inputs: Inputs) -> Contender:
    wrapper, shape, batch = _library().BatchAttention(device=inputs.q.device), inputs.shape, _metadata(inputs)
    requests = batch.q_offsets, batch.page_offsets, batch.pages, batch.kv_lens
    sizes = shape.heads, shape.kv_heads, shape.dim, shape.v_dim, shape.page_size
    plan = partial(wrapper.plan, *requests, *sizes, causal=shape.causal, **_dtypes(inputs))
    return _planned(plan, partial(wrapper.run, inputs.q, (inputs.k, inputs.v)))._replace(unpack=itemgetter(0))


def decode(inputs: Inputs) -> Contender:
    flashinfer, shape, batch = _library(), inputs.shape, _metadata(inputs)
    scratch = _scratch(PLAN_SCRATCH_BYTES, inputs.q.device)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(scratch, use_tensor_cores=True, backend="fa2")
    pages = batch.page_offsets, batch.pages, batch.last_page_lens
    plan = partial(wrapper.plan, *pages, shape.heads, shape.kv_heads, shape.dim, shape.page_size, **_dtypes(inputs))
    return _planned(plan, partial(wrapper.run, inputs.q, (inputs.k, inputs.v)))


def xqa(inputs: Inputs) -> Contender:
    attend, shape = _library().decode.xqa_batch_decode_with_kv_cache, inputs.shape
    scratch = _scratch(XQA_SCRATCH_BYTES, inputs.q.device)
    requests = inputs.page_table, inputs.kv_lens, max(shape.kv_lens)
    return Contender(partial(attend, inputs.q, (inputs.k, inputs.v), scratch, *requests, shape.dim**-0.5))


def latent(inputs: Inputs, backend: str) -> Contender:
    flashinfer, shape, batch = _library(), inputs.shape, _metadata(inputs)
    scratch = _scratch(PLAN_SCRATCH_BYTES, inputs.q.device)
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(scratch, backend=backend)
    widths = [shape.v_dim, shape.dim - shape.v_dim]  # the columns that double as the value, and the rotary ones
    requests = batch.q_offsets, batch.page_offsets, batch.pages, batch.kv_lens
    sizes = shape.heads, *widths, shape.page_size
    causal = shape.causal and not shape.is_decode
    plan = partial(wrapper.plan, *requests, *sizes, causal=causal, sm_scale=shape.dim**-0.5, **_dtypes(inputs))
    return _planned(plan, partial(wrapper.run, *inputs.q.split(widths, -1), *inputs.k[:, :, 0].split(widths, -1)))
