"""What `FlopCounterMode` counts, and by it what selective checkpointing runs again."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count
from traced_calls import CASES

import rapt
from rapt.integrations.pytorch import attention_ops
from rapt.ops.unpaged import ATTENTION

pytestmark = pytest.mark.training


def counted(fn, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        result = fn(*args, **kwargs)
    return counter.get_total_flops(), result


def both_passes(fn, *args, **kwargs):
    forward, out = counted(fn, *args, **kwargs)
    return forward, counted(out.sum().backward)[0]


def of_sdpa(q_lens, kv_lens, heads=4, dim=16, v_dim=8):
    """PyTorch's counts for its fused kernels, with one call for each request."""
    forward = backward = 0
    for rows, keys in zip(q_lens, kv_lens, strict=True):
        shapes = (1, heads, rows, dim), (1, heads, keys, dim), (1, heads, keys, v_dim)
        forward += sdpa_flop_count(*shapes)
        backward += sdpa_backward_flop_count((1, heads, rows, v_dim), *shapes)
    return forward, backward


def leaf(*shape, device="cpu"):
    return torch.randn(shape, device=device, requires_grad=True)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"score_mod": lambda score, b, h, i, j: 2 * score}])
def test_dense_calls_count_as_sdpa_does(options, device):
    q, k, v = leaf(3, 5, 4, 16, device=device), leaf(3, 7, 2, 16, device=device), leaf(3, 7, 2, 8, device=device)
    expected = of_sdpa([5] * 3, [7] * 3)
    assert both_passes(rapt.attention, q, k, v, **options) == expected
    assert both_passes(rapt.attention, *(x.transpose(1, 2) for x in (q, k, v)), layout="bhsd", **options) == expected


def test_packed_sequences_count_by_their_lengths():
    q, k, v = leaf(8, 4, 16), leaf(12, 2, 16), leaf(12, 2, 8)
    offsets = torch.tensor([0, 1, 8]), torch.tensor([0, 9, 12])
    assert both_passes(rapt.varlen_attention, q, k, v, *offsets) == of_sdpa([1, 7], [9, 3])
    assert both_passes(rapt.varlen_attention, q, k, v, *offsets, kv_lens=torch.tensor([2, 3])) == of_sdpa(
        [1, 7], [2, 3]
    )
    unknown = [leaf(*x.shape, device="meta") for x in (q, k, v)] + [x.to("meta") for x in offsets]
    assert both_passes(rapt.varlen_attention, *unknown) == of_sdpa([4, 4], [6, 6])
    fused = both_passes(rapt.packed_attention, leaf(8, 3, 4, 16), layout="t3hd", q_offsets=offsets[0])
    assert fused == of_sdpa([1, 7], [1, 7], v_dim=16)
    mixed = partial(rapt.packed_attention, layout="thd_bshd_bshd", q_offsets=offsets[0])
    assert both_passes(mixed, q, k.view(2, 6, 2, 16), v.view(2, 6, 2, 8)) == of_sdpa([1, 7], [6, 6])


def test_sparse_and_paged_calls():
    indices = torch.randint(9, (5, 3))
    assert both_passes(rapt.sparse_attention, leaf(5, 4, 16), leaf(9, 16), indices, v_dim=8) == of_sdpa([5], [3])
    cache = torch.randn(4, 4, 2, 16), torch.randn(4, 4, 2, 8), torch.arange(4).view(2, 2), torch.tensor([7, 3])
    assert counted(rapt.paged_attention, torch.randn(2, 4, 16), *cache)[0] == of_sdpa([1, 1], [7, 3])[0]
    q, offsets, (expected, _) = torch.randn(5, 4, 16), torch.tensor([0, 3, 5]), of_sdpa([3, 2], [7, 3])
    assert counted(rapt.paged_attention, q, *cache, q_offsets=offsets)[0] == expected
    assert counted(rapt.paged_attention, q, *cache, q_offsets=offsets, out=torch.empty(5, 4, 8))[0] == expected
    assert counted(rapt.plan_paged(q, *cache, q_offsets=offsets).run, q, *cache[:2])[0] == expected


def test_a_process_s_first_call_is_counted():
    program = """
import torch, rapt
from torch.utils.flop_counter import FlopCounterMode

x = torch.ones(1, 3, 2, 8)
with torch.inference_mode(), FlopCounterMode(display=False) as counter:
    rapt.attention(x, x, x)
print(counter.get_total_flops())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == [str(of_sdpa([3], [3], 2, 8, 8)[0])], result.stderr


def with_functions(q, k, v, *_):
    return (rapt.attention(q, k, v, dropout_p=0.3, mask_mod=lambda b, h, i, j: (i + j) % 3 != 0),)


def step(fn, inputs, saved=None):
    """The loss of a layer around `fn`. With `saved`, it is checkpointed."""

    def layer(*inputs):
        return fn(*(x.sin() if x.requires_grad else x for x in inputs))[0].sin().sum()

    if saved is None:
        return layer(*inputs)
    contexts = partial(create_selective_checkpoint_contexts, saved)
    return checkpoint(layer, *inputs, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("name", ["dense", "varlen", "packed", "sparse", "functions"])
def test_saving_the_attention_ops_runs_attention_once(name):
    case = CASES["dense"]._replace(fn=with_functions) if name == "functions" else CASES[name]
    inputs = [x.requires_grad_(x.is_floating_point()) for x in case.inputs()]
    leaves = [x for x in inputs if x.requires_grad]

    def gradients(saved):
        torch.manual_seed(0)
        return torch.autograd.grad(step(case.fn, inputs, saved), leaves, allow_unused=True)

    (plain, expected), (selective, got), (full, _) = (counted(gradients, x) for x in (None, attention_ops(), []))
    assert 0 < plain == selective < full
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("saved", "runs"), [(attention_ops(), 1), ([], 2)], ids=["saved", "recomputed"])
def test_compiled_checkpointing_saves_them_too(saved, runs, monkeypatch):
    contexts, launches, launch = partial(create_selective_checkpoint_contexts, saved), [], ATTENTION._launch
    monkeypatch.setattr(ATTENTION, "_launch", lambda *args: launches.append(1) or launch(*args))

    def layer(x):
        return rapt.attention(x.sin(), x, x).sin().sum()

    @torch.compile(fullgraph=True, backend="aot_eager_decomp_partition")
    def compiled(x):
        return checkpoint(layer, x, use_reentrant=False, context_fn=contexts)

    x = leaf(1, 5, 2, 8)
    got = torch.autograd.grad(compiled(x), x)
    assert len(launches) == runs
    torch.testing.assert_close(got, torch.autograd.grad(layer(x), x))
