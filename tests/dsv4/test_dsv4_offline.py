"""The DeepSeek-V4 layer's own kernels compile at the Flash model's sizes, and a step launches few of them."""

import pytest
import torch
from offline import absent_gpu

from rapt import dsv4
from rapt.dsv4 import serving
from rapt.problem.dsv4.records import Gates, StateUpdate, WindowWrite
from rapt.problem.hardware import TARGETS

pytestmark = pytest.mark.offline
each_target = pytest.mark.parametrize("target", ["sm90", "gfx942"])

LAUNCHES = {
    "sliding": "lists norm_rope norm_rope norm_rope window",
    "csa": "lists norm_rope compress norm_rope translate norm_rope window states",
    "hca": "lists norm_rope compress norm_rope norm_rope window states",
}


def assert_fit(launches, target):
    for launch in {id(launch.kernel): launch for launch in launches}.values():
        assert launch.shared_bytes <= TARGETS[target].shared_bytes, launch.name
        if TARGETS[target].is_nvidia:
            # The cosine keeps an array of 32 bytes for arguments far larger than any that it gets here.
            assert launch.spilled_bytes <= (32 if launch.kernel.name in ("lists_kernel", "compress_kernel") else 0)


@each_target
@pytest.mark.parametrize("kind", LAUNCHES)
@torch.no_grad()
def test_a_step_compiles_once_for_any_batch(target, kind, monkeypatch):
    """No kernel sees the two sizes that are made small. Attention and the indexer have tests of their own."""
    config = dsv4.Config(layer_kinds=[kind], hidden_size=16, o_lora_rank=2)
    layer = dsv4.Attention(config, 0, device="meta", dtype=torch.bfloat16).to_empty(device="cpu")
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, weight, bias=None: x.new_empty(len(x), len(weight)))
    monkeypatch.setattr(serving, "sparse_attention", lambda q, *_, **__: q.new_empty(q.shape))
    monkeypatch.setattr(serving, "select_entries", lambda q, *_, k, **__: torch.empty(len(q), k, dtype=torch.int32))
    runs = []
    for sequences, each, length in ((1, 1, 4096), (3, 5, 70_001), (16, 1, 1 << 14)):
        cache = dsv4.Cache(
            config, max_sequences=sequences, max_length=length, blocks=each, max_drafts=3, dtype=torch.bfloat16
        )
        with absent_gpu(target) as launches:
            step = cache.reserve_step(sequences, each)
            layer(torch.empty(step.tokens, 16, dtype=torch.bfloat16), step)
        assert [launch.kernel.name for launch in launches] == [f"{name}_kernel" for name in LAUNCHES[kind].split()]
        runs.append([launch.kernel.hash for launch in launches])
    assert runs[0] == runs[1] == runs[2]
    assert_fit(launches, target)


@each_target
def test_the_variants_that_no_layer_launches_compile(target):
    from rapt.kernels.portable.dsv4.rings import update_states, write_window

    kv, numbers = torch.empty(4, 1024, dtype=torch.bfloat16), torch.empty(600, dtype=torch.int64)
    gates = Gates(kv, kv, torch.empty(4, 1024), *torch.empty(2, 2, 11, 1024))
    with absent_gpu(target) as launches:
        write_window(WindowWrite(kv[:, :512], numbers, numbers, numbers[:2], kv.new_empty(2, 131, 512), 2), False)
        update_states(StateUpdate((gates,), numbers.view(-1, 4), numbers), False)
        dsv4.csa_translate_pack(
            topk_local=numbers.new_empty(256, 2048),
            block_tables=numbers.view(2, -1),
            positions=numbers,
            kv_indptr_csa=numbers,
            batch_id_per_token=numbers,
            skip_prefix_len_per_token=numbers,
            kv_indices_csa=numbers.clone(),
            swa_pages=1,
            csa_block_capacity=64,
        )
    assert [launch.grid for launch in launches] == [(4, 1), (150, 1, 1), (256, 8)]
    assert_fit(launches, target)
