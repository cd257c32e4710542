"""The drop-in for FlexAttention, beside PyTorch's own."""

import mods
import pytest
import torch
from torch.nn.attention import flex_attention as original

import rapt
from rapt.integrations.pytorch import flex_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")


def inputs(device, queries=150, keys=330, kv_batch=2):
    q = torch.randn(2, queries, 4, 64, device=device).transpose(1, 2) * 2
    return q, *torch.randn(2, kv_batch, 2, keys, 64, device=device)


@pytest.mark.parametrize("block_size", [128, (64, 256), 32], ids=str)
def test_it_agrees_with_pytorch(device, block_size):
    tensors = inputs(device)
    blocks = original.create_block_mask(mods.by_request_and_head, 2, 4, 150, 330, device, BLOCK_SIZE=block_size)
    options = {"score_mod": mods.gated, "block_mask": blocks, "enable_gqa": True, "scale": 0.2}
    request = original.AuxRequest(lse=True)
    out, aux = flex_attention(*tensors, **options, return_aux=request, kernel_options={"BLOCK_M": 64})
    expected, expected_aux = original.flex_attention(*(x.double() for x in tensors), **options, return_aux=request)
    torch.testing.assert_close((out, aux.lse), (expected.float(), expected_aux.lse.float()), rtol=1e-4, atol=1e-4)
    assert out.stride() == tensors[0].stride()


def test_listed_blocks_alone_are_seen():
    q, k, v = inputs("cpu", 128, 330, kv_batch=1)
    counts, indices = torch.tensor([[[2]]], dtype=torch.int32), torch.tensor([[[[2, 0, 1]]]], dtype=torch.int32)
    blocks = original.BlockMask.from_kv_blocks(counts, indices, seq_lengths=(128, 330))
    out, lse = flex_attention(q, k, v, block_mask=blocks, enable_gqa=True, return_lse=True)
    k, v, seen = k.expand(2, -1, -1, -1), v.expand(2, -1, -1, -1), torch.arange(330) // 128 != 1
    torch.testing.assert_close((out, lse), rapt.attention(q, k, v, layout="bhsd", mask=seen, return_lse=True))


def test_it_works_under_torch_compile():
    tensors = [x.requires_grad_() for x in inputs("cpu", 150, 150)]
    blocks = original.create_block_mask(mods.prefix_documents(150, "cpu"), None, None, 150, 150, "cpu")
    torch.compiler.reset()
    found = []
    for function in (flex_attention, torch.compile(flex_attention, backend="aot_eager", fullgraph=True)):
        out = function(*tensors, mods.gated, blocks, enable_gqa=True)
        found.append((out, *torch.autograd.grad(out.square().sum(), tensors)))
    torch.testing.assert_close(*found)


def test_refusals():
    tensors = inputs("cpu")
    with pytest.raises(ValueError, match="enable_gqa"):
        flex_attention(*tensors)
    with pytest.raises(rapt.UnsupportedError, match="max_scores"):
        flex_attention(*tensors, enable_gqa=True, return_aux=original.AuxRequest(max_scores=True))
    with pytest.raises(ValueError, match="block_mask was made for"):
        flex_attention(*tensors, None, original.create_block_mask(original.noop_mask, 1, 1, 9, 9, "cpu"), None, True)
