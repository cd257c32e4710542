"""The benchmark's masks and score functions: that each contender gets the pattern, and that the check sees it."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from test_bench import CPU, fake_bench

from rapt.bench.accuracy import SampledReference
from rapt.bench.cases import Task, dense
from rapt.bench.contenders import forward_and_backward, rapt_forward, rapt_training
from rapt.bench.gradient_accuracy import GradientReference
from rapt.bench.inputs import make_inputs
from rapt.bench.results import Status
from rapt.bench.runner import run_case
from rapt.bench.suites import all_cases, select_cases

LENGTH, BLOCK = 640, 128


def small(shape):
    lengths = (LENGTH,) * min(shape.batch, 2)
    sizes = {"heads": 4, "kv_heads": 2, "dim": 16, "v_dim": 16, "bias_heads": min(shape.bias_heads, 4)}
    return replace(shape, q_lens=lengths, kv_lens=lengths, **sizes)


def listed(counts, indices):
    """[batch, 1, rows, columns] of blocks."""
    taken = torch.arange(indices.shape[-1]) < counts[..., None]
    return torch.zeros_like(taken).scatter(-1, indices.long(), taken)


def fa4(q, k, v, *, causal, score_mod=None, mask_mod=None, aux_tensors=None, block_sparse_tensors=None, **options):
    """As in FlashAttention-4, an index is a vector of one, and a function is asked only about the partial blocks."""
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * options["softmax_scale"]
    b, h, i, j = (index[None] for index in torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij"))
    arguments = {"b": b, "h": h, "q_idx": i, "kv_idx": j, "seqlen_info": None, "aux_tensors": aux_tensors}
    seen = ((j <= i) | (not causal))[0]
    if score_mod:
        scores = score_mod(scores, **arguments)[0]
    if block_sparse_tensors:
        partial, whole = listed(*block_sparse_tensors[:2]), listed(*block_sparse_tensors[2:])
        by_key = options["block_sparse_tensors_bwd"]
        assert torch.equal(listed(*by_key[:2]).mT, partial) and torch.equal(listed(*by_key[2:]).mT, whole)
        partial, whole = (x.repeat_interleave(BLOCK, 2).repeat_interleave(BLOCK, 3) for x in (partial, whole))
        seen = seen & (whole | partial & (mask_mod(**arguments)[0] if mask_mod else True))
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v.float()).to(q.dtype), None


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    modules = {
        "cutlass": SimpleNamespace(cute=SimpleNamespace(jit=lambda f: f), Int32=torch.int32, Float32=torch.float32),
        "flash_attn.cute": SimpleNamespace(flash_attn_func=fa4),
        "flash_attn.cute.utils": SimpleNamespace(scalar_to_ssa=lambda value, dtype: value[None].to(dtype)),
        "flash_attn.cute.block_sparsity": SimpleNamespace(BlockSparseTensorsTorch=lambda *lists, block_size: lists),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    yield
    sys.modules.pop("rapt.bench.peers.cute_patterns", None)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("case", select_cases(["masks*"]), ids=lambda case: case.name)
def test_every_contender_computes_the_case(case):
    # On the CPU, SDPA has one back end for masks, and FlexAttention has no backward pass.
    peers = {"sdpa" if peer in ("cudnn", "sdpa-efficient") else peer for peer in case.peers}
    peers -= set() if case.task is Task.FORWARD else {"flex"}
    (result,) = run_case(replace(case, shape=small(case.shape), peers=tuple(peers)), fake_bench())
    assert [(entry.status, entry.reason) for entry in result.entries] == [(Status.OK, None)] * (1 + len(peers))


@pytest.mark.parametrize("case", select_cases(["masks"]), ids=lambda case: case.name)
def test_a_contender_that_ignores_the_pattern_is_wrong(case):
    inputs = make_inputs(small(case.shape), CPU)
    plain = rapt_forward(replace(inputs, bias=None, pattern_options={}))
    assert SampledReference(inputs).check(plain.run()).fault


def test_a_learned_bias_has_its_gradient_checked():
    inputs = make_inputs(small(all_cases()["masks-training/bias-learned"].shape), CPU)
    *others, bias_gradient = forward_and_backward(rapt_training, inputs).run()
    assert "bias gradient" in GradientReference(inputs).check([*others, bias_gradient * 1.1]).fault


@pytest.mark.parametrize(("pattern", "share"), [("blocks of 128", 0.25), ("padding", 0.8), ("ALiBi", 1)])
def test_hidden_pairs_are_no_work(pattern, share):
    shape = dense(2, 2560, 2)
    assert replace(shape, pattern=pattern).flops() == share * shape.flops()
