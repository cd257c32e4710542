"""The public indexer: FP8 keys as the engines page them, and its calls under a tracer."""

import bounds
import pytest
import torch
from offline import absent_gpu

from rapt.dsv4 import indexer_scores, top_k
from rapt.ops.indexer import select_entries
from rapt.problem.hardware import TARGETS

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
OWNERS, VISIBLE = [0, 0, -1, 1], [150, 149, 9, 70]


def fp8_call(q_dtype, capacity, device="cpu", heads=5, dim=32):
    """A page holds its keys and then their scales. Block 0 is unused and all NaN, and one table entry is no block."""
    width = -(-max(VISIBLE) // capacity)
    pages = torch.full((2 * width + 1, capacity * (dim + 4)), 255, dtype=torch.uint8, device=device)
    keys = pages[:, : capacity * dim].view(FP8).unflatten(1, (capacity, dim))
    scales = pages[:, capacity * dim :].view(torch.float32)
    keys[1:], scales[1:] = (
        (100 * torch.randn(keys[1:].shape)).clamp(-448, 448).to(FP8),
        torch.rand(scales[1:].shape) / 50,
    )
    tables = (torch.randperm(2 * width) + 1).view(2, width).int()
    tables[1, 1] = -1
    return {
        "q": torch.randn(len(OWNERS), heads, dim).to(q_dtype).to(device),
        "weights": torch.randn(len(OWNERS), heads, device=device),
        "key_pool": keys,
        "block_tables": tables.to(device),
        "batch_ids": torch.tensor(OWNERS, device=device),
        "visible": torch.tensor(VISIBLE, device=device),
        "max_entries": max(VISIBLE),
        "key_scales": scales,
    }


@pytest.mark.parametrize(("q_dtype", "capacity"), [(FP8, 64), (BF16, 5), (torch.float32, 64)])
def test_scores_of_fp8_keys(general_backend, q_dtype, capacity):
    call = fp8_call(q_dtype, capacity, general_backend.device)
    with bounds.enforced():
        scores = indexer_scores(**call)
    keys = call["key_pool"].double() * call["key_scales"][..., None]
    keys = keys[call["block_tables"]].masked_fill((call["block_tables"] < 0)[..., None, None], 0).flatten(1, 2)
    # The tensor cores add FP8 products with fewer bits than fp32 has.
    tolerance = 2e-3 if q_dtype == FP8 and general_backend.on_gpu else 1e-5
    for token in (0, 1, 3):
        products = keys[OWNERS[token], : VISIBLE[token]] @ call["q"][token].double().T
        exact = products.relu() @ call["weights"][token].double()
        assert (scores[token, : len(exact)] - exact).norm() <= tolerance * exact.norm()
    assert select_entries(**call, k=9).equal(top_k(scores, call["visible"] * (call["batch_ids"] >= 0), 9))


@pytest.mark.parametrize("lends", [False, True])
def test_both_calls_compile_into_one_graph(lends):
    call = fp8_call(BF16, 64) | {"batch_ids": torch.tensor([0, 0, 1, 1])}
    call["weights"].requires_grad_()

    def pick(call):
        scores = indexer_scores(**call, out=torch.empty(4, 150) if lends else None)
        return top_k(scores, call["visible"], 12, out=torch.empty(4, 12, dtype=torch.int32) if lends else None)

    assert torch.compile(pick, fullgraph=True, backend="aot_eager")(call).equal(pick(call))


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("key_scales", lambda _: None, ValueError, "key_scales is None, but key_pool is FP8"),
        ("key_scales", lambda scales: scales[:, :3], ValueError, "key_scales has shape"),
        ("key_scales", torch.Tensor.half, TypeError, "key_scales has dtype"),
        ("key_pool", torch.Tensor.bfloat16, ValueError, "key_scales was given"),
        ("key_pool", lambda keys: keys.view(torch.uint8), TypeError, "key_pool has dtype"),
    ],
)
def test_refusals(name, change, error, message):
    call = fp8_call(BF16, 5)
    with pytest.raises(error, match=message):
        indexer_scores(**call | {name: change(call[name])})


@pytest.mark.offline
@pytest.mark.parametrize(("target", "q_dtype"), [("sm90", FP8), ("sm90", BF16), ("sm80", FP8), ("gfx942", BF16)])
def test_the_kernel_compiles_and_fits(target, q_dtype):
    with absent_gpu(target) as launches:
        indexer_scores(**fp8_call(q_dtype, 64, heads=64, dim=128))
    (launch,) = launches
    assert launch.shared_bytes <= TARGETS[target].shared_bytes
    if target == "sm90":
        assert ("f32.e4m3.e4m3" in launch.kernel.asm["ptx"]) == (q_dtype == FP8) and launch.spilled_bytes == 0
