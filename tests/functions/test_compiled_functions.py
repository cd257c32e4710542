"""Calls with functions compile into one graph, which follows all that the functions capture."""

import mods
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import create_block_mask

import rapt
from rapt.integrations.pytorch import flex_attention


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


def peaked(length, batch=2):
    return 3 * torch.randn(batch, length, 2, 8)


def test_a_graph_follows_captured_tensors_and_numbers():
    state = {}

    def attend(q):
        def score_mod(score, b, h, i, j):
            return score * state["gain"] + state["table"][h, (i - j) % state["period"]] * state["scalar"]

        return rapt.attention(q, q, q, score_mod=score_mod, mask_mod=lambda b, h, i, j: abs(i - j) < q.shape[1] // 2)

    ours, counter = compiled(attend)
    for step in range(6):
        state.update(gain=0.5 + step, period=2 * step + 3, table=torch.randn(2, 20 + step), scalar=torch.randn(()))
        q = peaked(9 + step)
        torch.testing.assert_close(ours(q), attend(q))
        state["table"].neg_()
        torch.testing.assert_close(ours(q), attend(q))
    assert counter.frame_count == 2  # the second is dynamic


def test_a_graph_follows_new_closures_and_what_shapes_the_code():
    def attend(q, score_mod):
        return rapt.attention(q, q, q, score_mod=score_mod)

    def closure(power, offset):
        return lambda score, b, h, i, j: abs(-abs(score)) ** power / 9 + (j.long() + offset) % 7

    ours, q = compiled(attend)[0], peaked(9)
    for score_mod in (*map(closure, (2, 3, 0.5, 1.5), (1, 2, 2**40, 3)), mods.gated):
        torch.testing.assert_close(ours(q, score_mod), attend(q, score_mod))


def test_a_block_mask_is_made_in_a_graph_with_dynamic_sizes():
    def attend(q, k, labels):
        sizes = {"q_len": q.shape[1], "kv_len": k.shape[1], "batch": q.shape[0]}
        blocks = rapt.BlockMask.from_function(lambda b, h, i, j: labels[b, i] == labels[b, j], **sizes)
        square = rapt.BlockMask.from_function(lambda b, h, i, j: j <= i, **sizes | {"q_len": k.shape[1]}, device="cpu")
        return rapt.attention(q, k, k, block_mask=blocks), rapt.attention(k, k, k, block_mask=square)

    ours, counter = compiled(attend, "eager", dynamic=True)
    for batch, queries, keys in ((3, 70, 150), (4, 130, 130), (5, 140, 200)):
        arguments = peaked(queries, batch), peaked(keys, batch), torch.randint(3, (batch, keys)).sort().values
        torch.testing.assert_close(ours(*arguments), attend(*arguments))
    assert counter.frame_count == 1


def test_a_graph_follows_pytorchs_block_masks():
    ours = compiled(flex_attention)[0]
    for length, reach in ((150, 9), (150, 140), (300, 70)):
        q, kept = peaked(length).transpose(1, 2), torch.rand(length) < 0.8

        def mask_mod(b, h, i, j, reach=reach, kept=kept):  # the compiler may take defaults for constants
            return ((i - j).abs() < reach) & kept[j]

        blocks = create_block_mask(mask_mod, None, None, length, length, "cpu")
        torch.testing.assert_close(ours(q, q, q, block_mask=blocks), flex_attention(q, q, q, block_mask=blocks))


def test_a_checkpointed_call():
    def attend(q, table):
        return rapt.attention(q, q, q, score_mod=mods.relative_bias(table), mask_mod=lambda b, h, i, j: abs(i - j) < 3)

    ours = compiled(lambda *inputs: torch.utils.checkpoint.checkpoint(attend, *inputs, use_reentrant=False))[0]
    inputs = peaked(9).requires_grad_(), torch.randn(2, 5, requires_grad=True)
    torch.testing.assert_close(*[torch.autograd.grad(f(*inputs).square().sum(), inputs) for f in (ours, attend)])


def test_varlen_and_paged_calls():
    offsets, table = torch.tensor([0, 4, 9], dtype=torch.int32), torch.tensor([[1], [0]], dtype=torch.int32)
    functions = {"score_mod": mods.relative_bias(torch.randn(2, 5)), "mask_mod": mods.by_request_and_head}

    def attend(q, pages):
        paged = rapt.paged_attention(q[:2], pages, pages, table, offsets[1:], **functions)
        return rapt.varlen_attention(q, q, q, offsets, offsets, **functions), paged

    arguments = peaked(9)[0], peaked(16)
    torch.testing.assert_close(compiled(attend)[0](*arguments), attend(*arguments))


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, i, j: torch.lgamma(s), "uses lgamma"),
        (lambda s, b, h, i, j: i > j, "score_mod returned torch.bool"),
        (lambda s, b, h, i, j: s if i > j else -s, "branch"),
    ],
)
def test_a_bad_function_is_refused_by_cause(score_mod, message):
    def attend(q):
        return rapt.attention(q, q, q, score_mod=score_mod)

    with pytest.raises(Exception, match=message):  # the compiler wraps it
        compiled(attend)[0](peaked(5))
    torch.compiler.reset()
    with pytest.raises((rapt.UnsupportedError, TypeError), match=message):
        torch.compile(attend, backend="eager")(peaked(5))
