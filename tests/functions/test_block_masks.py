"""`rapt.BlockMask`, and functions under PyTorch's compilers and transforms."""

import pickle

import mods
import pytest
import torch

import rapt


def causal(b, h, i, j):
    return j <= i


def tensors(device="cpu", queries=130, keys=200):
    dtype = torch.float32 if device == "cpu" else torch.float16
    return [torch.randn(2, n, 2, 64, device=device, dtype=dtype, requires_grad=True) for n in (queries, keys, keys)]


def test_cells_are_hidden_partial_or_whole(device):
    index = torch.arange(200, device=device)
    expected = [[2, 1, 1, 0], [2, 2, 1, 1], [2, 2, 2, 1]]
    made = rapt.BlockMask.from_function(causal, q_len=130, kv_len=200, device=device)
    for mask in (made, rapt.BlockMask.from_dense(index <= index[70:, None])):
        assert mask._cells.states.tolist() == [[expected]]
        assert repr(mask).startswith("BlockMask(shape=[1, 1, 130, 200], density=91.7%")


def hard_to_bound(device):
    """Sums that wrap round, equality with gaps, a choice, a cast and a table of both indices."""
    labels, table = torch.arange(300, device=device) // 70 % 2 * 2, torch.rand(5, 5, device=device) < 0.5
    yield lambda b, h, i, j: (i + (2**31 - 200)) + j < 0
    yield lambda b, h, i, j: (labels[i] == labels[j] + 1) ^ ((i - j).abs() < 130)
    yield lambda b, h, i, j: torch.where(i < j, j - i, 2 * (i - j)).long() != 500
    yield lambda b, h, i, j: table[i // 64, j // 64] & ((i < j).int() + (j < 128) >= 1)
    yield lambda b, h, i, j: (i - j).float() / (j - 64) > 0
    yield from (mods.Drawn(seed, device).mask_mod for seed in range(6))


def test_bounds_never_change_a_cell(kernel_device):
    index, zero = torch.arange(300, dtype=torch.int32, device=kernel_device), torch.tensor(0, device=kernel_device)
    for mask_mod in hard_to_bound(kernel_device):
        seen = mask_mod(zero, zero, index[:, None], index).expand(300, 300)
        expected = [[int(cell.any()) + int(cell.all()) for cell in line.split(64, 1)] for line in seen.split(64)]
        made = rapt.BlockMask.from_function(mask_mod, q_len=300, kv_len=300, device=kernel_device)
        assert made._cells.states.tolist() == [[expected]]


def test_a_block_mask_never_changes_and_can_be_stored():
    q, k, v = tensors()
    kept = torch.rand(200) < 0.5
    expected = rapt.attention(q, k, v, mask=kept)
    made = rapt.BlockMask.from_function(lambda b, h, i, j: kept[j], q_len=130, kv_len=200)
    masks = made, rapt.BlockMask.from_dense(kept.expand(130, 200)), pickle.loads(pickle.dumps(made))
    kept.logical_not_()
    for mask in masks:
        assert torch.equal(rapt.attention(q, k, v, block_mask=mask), expected)


def test_a_shared_mask_is_that_of_the_first_request_and_head():
    q, k, v = tensors()
    shared = rapt.BlockMask.from_function(mods.by_request_and_head, q_len=130, kv_len=200, device="cpu")
    expected = rapt.attention(q, k, v, mask_mod=lambda b, h, i, j: mods.by_request_and_head(0, 0, i, j))
    assert torch.equal(rapt.attention(q, k, v, block_mask=shared), expected)


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0)])
def test_empty_axes(device, lengths):
    q, k, v = (torch.ones(1, n, 1, 16, device=device) for n in (*lengths, lengths[1]))
    mask = rapt.BlockMask.from_function(causal, q_len=lengths[0], kv_len=lengths[1], device=device)
    assert torch.equal(rapt.attention(q, k, v, block_mask=mask), torch.zeros_like(q))


def test_bad_block_masks_are_refused():
    q, k, v = tensors()
    for sizes in ({"q_len": 128}, {"kv_len": 256}, {"batch": 3}, {"heads": 4}):
        mask = rapt.BlockMask.from_function(causal, **{"q_len": 130, "kv_len": 200, "device": "cpu"} | sizes)
        with pytest.raises(ValueError, match=r"block_mask was made for .* the call has \[2, 2, 130, 200\]"):
            rapt.attention(q, k, v, block_mask=mask)
    offsets, indices = torch.tensor([0, 130]), torch.zeros(1, 1, 2, 3, dtype=torch.int32)
    with pytest.raises(rapt.UnsupportedError, match="block_mask was given to a varlen call"):
        rapt.varlen_attention(q[0], q[0], q[0], offsets, offsets, block_mask=mask)
    with pytest.raises(ValueError, match="multiple of 64"):
        rapt.BlockMask.from_indices(indices, q_len=130, kv_len=200, block_size=96)
    with pytest.raises(ValueError, match="need 3 in its third axis"):
        rapt.BlockMask.from_indices(indices, q_len=130, kv_len=200, block_size=64)
    with pytest.raises(TypeError, match="mask has dtype"):
        rapt.BlockMask.from_dense(torch.ones(3, 3))
    with pytest.raises(TypeError, match="from_function"):
        rapt.BlockMask(causal)


def test_a_fixed_order_is_refused_where_kernels_have_none():
    q, k, v = (x.detach().half() for x in tensors())
    score_mod = mods.relative_bias(torch.randn(2, 9, requires_grad=True))
    with pytest.raises(rapt.UnsupportedError, match="no fixed order"):
        rapt.explain(rapt.attention, q, k, v, score_mod=score_mod, deterministic=True, target="sm90")


@pytest.mark.parametrize("how", ["compile", "export", "func", "checkpoint", "hooks"])
def test_tracers_and_transforms_keep_results_and_gradients(torch_backend, how):
    device = torch_backend.device.type
    inputs = *tensors(device), torch.randn(2, 9, device=device, requires_grad=True)
    blocks = rapt.BlockMask.from_function(causal, q_len=130, kv_len=200, device=device)
    kept = torch.rand(200, device=device) < 0.8

    class Layer(torch.nn.Module):
        def forward(self, q, k, v, table):
            options = {"score_mod": mods.relative_bias(table * 2), "mask_mod": lambda b, h, i, j: kept[j]}
            return rapt.attention(q, k, v, block_mask=blocks, **options).float().square().sum()

    layer = Layer()
    expected = torch.autograd.grad(layer(*inputs), inputs)
    if how == "func":
        found = torch.func.grad(layer, (0, 1, 2, 3))(*inputs)
    elif how == "hooks":
        with torch.autograd.graph.save_on_cpu():
            loss = layer(*inputs)
        found = torch.autograd.grad(loss, inputs)
    elif how == "checkpoint":
        found = torch.autograd.grad(torch.utils.checkpoint.checkpoint(layer, *inputs, use_reentrant=False), inputs)
    elif how == "export":
        found = torch.autograd.grad(torch.export.export(layer, inputs).module()(*inputs), inputs)
    else:
        torch.compiler.reset()
        found = torch.autograd.grad(torch.compile(layer, backend="aot_eager", fullgraph=True)(*inputs), inputs)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-2)


def test_block_masks_compile_into_one_graph():
    made = rapt.BlockMask.from_function(causal, q_len=130, kv_len=200, device="cpu")

    def attend(q, k, v, indices, dense):
        masks = made, rapt.BlockMask.from_indices(indices, q_len=130, kv_len=200), rapt.BlockMask.from_dense(dense)
        return sum(rapt.attention(q, k, v, block_mask=mask) for mask in masks)

    torch.compiler.reset()
    arguments = *tensors(), torch.tensor([[[[1], [0]]]]), torch.rand(130, 200) < 0.5
    found = []
    for function in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True)):
        out = function(*arguments)
        found.append((out, *torch.autograd.grad(out.square().sum(), arguments[:3])))
    torch.testing.assert_close(*found)


def test_vmap_over_a_captured_tensor():
    (q, k, v), tables = tensors(queries=5, keys=7), torch.randn(3, 2, 9)

    def attend(table):
        return rapt.attention(q, k, v, score_mod=mods.relative_bias(table))

    torch.testing.assert_close(torch.vmap(attend)(tables), torch.stack([*map(attend, tables)]))


@pytest.mark.gpu
def test_a_graph_follows_new_indices_and_captured_values(gpu_backend):
    q, k, v = (x.detach() for x in tensors("cuda", 512, 1024))
    scores, kept = torch.rand(2, 2, 4, 8, device="cuda"), torch.ones(1024, dtype=torch.bool, device="cuda")

    def attend(pipeline):
        blocks = rapt.BlockMask.from_indices(scores.topk(3).indices, q_len=512, kv_len=1024)
        return rapt.attention(q, k, v, block_mask=blocks, mask_mod=lambda b, h, i, j: kept[j], pipeline=pipeline)

    attend(gpu_backend.name)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend(gpu_backend.name)
    scores.uniform_(), kept[100:700].zero_()
    graph.replay()
    torch.testing.assert_close(out, attend("torch"), rtol=4e-3, atol=4e-3)


@pytest.mark.gpu
def test_a_million_tokens_take_less_than_a_gigabyte():
    document = torch.arange(1 << 20, device="cuda", dtype=torch.int32) >> 12
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mask = rapt.BlockMask.from_function(lambda b, h, i, j: document[i] == document[j], q_len=1 << 20, kv_len=1 << 20)
    assert mask.density == 1 / 256
    assert torch.cuda.max_memory_allocated() - before < 10**9


def test_a_mask_from_a_function_goes_only_with_its_own_alignment():
    q, k, sizes = torch.randn(1, 8, 1, 8), torch.randn(1, 40, 1, 8), {"q_len": 8, "kv_len": 40, "device": "cpu"}
    top_left = rapt.BlockMask.from_function(causal, **sizes, align="top_left")
    expected = rapt.attention(q, k, k, causal=True, align="top_left")
    torch.testing.assert_close(rapt.attention(q, k, k, block_mask=top_left, align="top_left"), expected)
    with pytest.raises(ValueError, match="made with align='top_left'"):
        rapt.attention(q, k, k, block_mask=top_left)
    with pytest.raises(ValueError, match="made with align='bottom_right'"):
        rapt.attention(q, k, k, block_mask=rapt.BlockMask.from_function(causal, **sizes), align="top_left")
