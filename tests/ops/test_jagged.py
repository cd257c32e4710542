"""Jagged nested tensors, against the oracle on each of their sequences."""

import oracle
import pytest
import torch
from torch.nested import nested_tensor_from_jagged

import rapt
from rapt.integrations.pytorch import scaled_dot_product_attention

Q_LENS, KV_LENS = (5, 0, 9, 2), (7, 3, 4, 0)


def jagged(lens, *shape, gain=1):
    """A nested tensor, and the leaf that holds its values."""
    leaf = (gain * torch.randn(sum(lens), *shape)).requires_grad_()
    return nested_tensor_from_jagged(leaf, torch.tensor([0, *lens]).cumsum(0)), leaf


def assert_right(outs, q, k, v, leaves, **options):
    expected = [oracle.attend(*sequence, **options)[0].float() for sequence in zip(q, k, v, strict=True)]
    results = []
    for each in (outs, expected):
        joined = torch.cat([*each])
        results.append((joined, *torch.autograd.grad(joined.sin().sum(), leaves)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.training
@pytest.mark.parametrize("gain", [1, 8], ids=["flat", "peaked"])
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_each_sequence_attends_by_itself(layout, gain):
    nested, leaves = zip(jagged(Q_LENS, 4, 16, gain=gain), jagged(KV_LENS, 2, 16), jagged(KV_LENS, 2, 8), strict=True)
    axis = layout.index("s")
    q, k, v = (x.transpose(1, 2) if axis == 2 else x for x in nested)
    out, lse = rapt.attention(q, k, v, layout=layout, causal=True, return_lse=True)
    assert lse.shape == out.shape[:-1] == q.shape[:-1]  # the same jagged size, so that they can be added
    sequences = [leaf.split(lens) for leaf, lens in zip(leaves, (Q_LENS, KV_LENS, KV_LENS), strict=True)]
    expected = [oracle.attend(*each, causal=True)[1].float() for each in zip(*sequences, strict=True)]
    torch.testing.assert_close(lse.values().movedim(axis - 1, 0), torch.cat(expected))
    assert_right([out.values().movedim(axis - 1, 0)], *sequences, leaves, causal=True)


@pytest.mark.training
def test_either_side_may_be_a_padded_batch():
    (nested, leaf), dense = jagged(Q_LENS, 2, 16), torch.randn(4, 7, 2, 16, requires_grad=True)
    out = rapt.attention(nested, dense, dense, kv_lens=torch.tensor(KV_LENS))
    keys = [x[:length] for x, length in zip(dense, KV_LENS, strict=True)]
    assert_right([out.values()], leaf.split(Q_LENS), keys, keys, (leaf, dense))
    assert_right(rapt.attention(dense, nested, nested), dense, *[leaf.split(Q_LENS)] * 2, (leaf, dense))


@pytest.mark.training
def test_a_fused_projection():
    qkv, leaf = jagged(Q_LENS, 3, 2, 16)
    out = rapt.packed_attention(qkv, layout="bs3hd", causal=True)
    assert_right([out.values()], *(x.split(Q_LENS) for x in leaf.unbind(1)), [leaf], causal=True)


def test_holes_are_never_read():
    padded = torch.full((2, 8, 2, 16), torch.nan)
    sequences = [padded[0, 1:4].normal_(), padded[1, 2:7].normal_()]
    x = torch.nested.narrow(padded, 1, torch.tensor([1, 2]), torch.tensor([3, 5]), layout=torch.jagged)
    for out, each in zip(rapt.attention(x, x, x).unbind(), sequences, strict=True):
        torch.testing.assert_close(out, oracle.attend(each, each, each)[0].float())


def test_a_sequence_whose_values_lie_unlike_its_keys_gets_nan():
    q, k, v = (jagged(lens, 2, 16)[0] for lens in ((2, 2, 2), (3, 4, 2), (3, 2, 4)))
    first, *others = rapt.attention(q, k, v).unbind()
    assert first.isfinite().all() and torch.cat(others).isnan().all()


@pytest.mark.training
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_in_place_of_sdpa(compiled):
    def layer(x):
        q = x.unflatten(-1, (2, 16)).transpose(1, 2)
        return x + scaled_dot_product_attention(q, q, q, is_causal=True).transpose(1, 2).flatten(-2)

    fn = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    x, leaf = jagged(Q_LENS, 32)
    out = (fn(x).values() - leaf).view(-1, 2, 16)
    assert_right([out], *[leaf.view(-1, 2, 16).split(Q_LENS)] * 3, [leaf], causal=True)


def test_what_cannot_work_is_refused():
    x, fewer = jagged(Q_LENS, 4, 16)[0], jagged(Q_LENS[:3], 4, 16)[0]
    first, grouped = x.transpose(1, 2), jagged(Q_LENS, 2, 16)[0].transpose(1, 2)
    mask, lens = torch.ones(1, 1, dtype=torch.bool), torch.tensor(Q_LENS)
    for error, message, call in (
        (rapt.UnsupportedError, "mask was given with nested", lambda: rapt.attention(x, x, x, mask=mask)),
        (ValueError, "with its own", lambda: rapt.attention(x, x, x, kv_lens=lens)),
        (ValueError, "only s may be jagged", lambda: rapt.attention(first, first, first)),
        (ValueError, "starts with the batch", lambda: rapt.attention(x, x, x, layout="sbhd")),
        (ValueError, "batch size", lambda: rapt.attention(x, x, fewer)),
        (ValueError, "batch size", lambda: rapt.attention(x, fewer, fewer)),
        (TypeError, "v .*torch.Tensor", lambda: rapt.attention(x, x, None)),
        (rapt.UnsupportedError, "attn_mask", lambda: scaled_dot_product_attention(first, first, first, mask)),
        (ValueError, "enable_gqa", lambda: scaled_dot_product_attention(first, grouped, grouped)),
    ):
        with pytest.raises(error, match=message):
            call()
