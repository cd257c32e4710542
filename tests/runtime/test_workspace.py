"""Scratch memory: sized and carved by one routine, reported exactly, bounded, and never assumed clean."""

import calls
import pytest
import torch
from checks import Guarded, assert_same_bits, check, run

import rapt
from rapt.runtime.workspace import Workspace, measure


def layout(workspace):
    return [
        workspace.take("flags", (3,), torch.uint8),
        workspace.take("nothing", (0, 5), torch.int32),
        workspace.take("partials", (7, 11), torch.float32),
        workspace.take("offsets", (5,), torch.int64),
    ]


def test_carving_takes_exactly_the_measured_bytes():
    buffer = Guarded((measure(layout),), torch.uint8, "cpu")
    regions = layout(Workspace(buffer.tensor))
    for index, region in enumerate(regions):
        region.fill_(index)
    assert all((region == index).all() for index, region in enumerate(regions))
    assert all(region.data_ptr() % 16 == 0 for region in regions)
    assert buffer.is_intact()
    with pytest.raises(ValueError, match="offsets"):
        layout(Workspace(buffer.tensor[:-1]))


def test_sizing_allocates_nothing():
    assert measure(lambda workspace: workspace.take("vast", (2**30, 2**30), torch.float32)) == 2**62


def test_a_name_is_taken_once():
    with pytest.raises(ValueError, match="flags"):
        measure(lambda workspace: (layout(workspace), layout(workspace)))


def test_one_byte_too_few_is_refused_with_the_number_needed(kernel_backend):
    call = calls.paged(calls.ragged(kernel_backend))
    options = {"causal": True, "pipeline": kernel_backend.name}
    needed = rapt.explain(call.fn, **call.arguments, **options).workspace_bytes
    assert needed > 0
    short = torch.empty(needed - 1, dtype=torch.uint8, device=kernel_backend.device)
    for fn in (rapt.paged_attention, rapt.plan_paged):
        with pytest.raises(ValueError, match=f"workspace.*({needed}|{needed:,})"):
            fn(**call.arguments, **options, workspace=short)


def test_one_dirty_workspace_serves_calls_of_every_kind_in_turn(kernel_backend):
    decode = calls.paged(calls.decodes(kernel_backend), decode=True)
    prefill = calls.paged(calls.ragged(kernel_backend))
    steps = [decode, prefill, calls.varlen(calls.ragged(kernel_backend)), decode]
    options = {"causal": True, "pipeline": kernel_backend.name, "return_lse": True}
    size = max(rapt.explain(call.fn, **call.arguments, **options).workspace_bytes for call in steps)
    workspace = torch.zeros(size, dtype=torch.uint8, device=kernel_backend.device)
    for call in steps:
        reused = call.fn(**call.arguments, **options, workspace=workspace)
        assert_same_bits(reused, run(kernel_backend, call, causal=True))


def test_wide_heads_at_every_batch_size(gpu_backend):
    geometry = calls.Geometry(64, 4, 256)
    for batch, longest in ((1, 3072), (2, 3072), (33, 3072), (528, 200)):
        lengths = [(1, longest)] + [(1, keys) for keys in torch.randint(1, longest // 4, (batch - 1,)).tolist()]
        check(gpu_backend, calls.paged(calls.random_sequences(lengths, gpu_backend.device, geometry), decode=True))


def decode_bytes(target, pipeline, requests, width):
    def meta(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    q, cache = meta(requests, 32, 128, dtype=torch.bfloat16), meta(70000, 16, 8, 128, dtype=torch.bfloat16)
    arguments = q, cache, cache, meta(requests, width), meta(requests)
    return rapt.explain(rapt.paged_attention, *arguments, target=target, pipeline=pipeline).workspace_bytes


@pytest.mark.parametrize(("target", "pipeline"), [("sm90", "hopper"), ("sm90", "portable"), ("gfx942", "portable")])
class TestBounds:
    @pytest.mark.parametrize("requests", [1, 128])
    def test_does_not_grow_with_the_context(self, target, pipeline, requests):
        assert (
            len({decode_bytes(target, pipeline, requests, keys // 16) for keys in (128000, 2**18, 2**19, 2**20)}) == 1
        )

    def test_that_of_a_batch_covers_all_smaller_batches(self, target, pipeline):
        sizes = [decode_bytes(target, pipeline, requests, 192) for requests in range(1, 600)]
        assert sizes == sorted(sizes)

    def test_that_of_a_dense_call_with_lengths_covers_all_smaller_dense_calls(self, target, pipeline):
        """Without lengths a large call needs none, while a small one may split its keys."""

        def dense_bytes(batch, queries, with_lengths=False):
            q, kv = (torch.empty(batch, n, 8, 128, dtype=torch.bfloat16, device="meta") for n in (queries, 30_000))
            kv_lens = torch.empty(batch, dtype=torch.int32, device="meta") if with_lengths else None
            options = {"kv_lens": kv_lens, "target": target, "pipeline": pipeline}
            return rapt.explain(rapt.attention, q, kv, kv, **options).workspace_bytes

        sizes = [dense_bytes(batch, queries) for batch in (1, 2, 5, 17, 64) for queries in (1, 16, 100, 512)]
        assert 0 < max(sizes) <= dense_bytes(64, 512, with_lengths=True)

    @pytest.mark.parametrize("rows", [400, 640, 2048])
    def test_that_of_a_sparse_call_with_offsets_covers_all_smaller_ones(self, target, pipeline, rows):
        def sparse_bytes(tokens):
            q, kv = (torch.empty(*n, 512, dtype=torch.bfloat16, device="meta") for n in ((tokens, 64), (4096,)))
            indices, offsets = (torch.empty(n, dtype=torch.int32, device="meta") for n in (tokens * rows, tokens + 1))
            options = {"offsets": offsets, "target": target, "pipeline": pipeline}
            return rapt.explain(rapt.sparse_attention, q, kv, indices, **options).workspace_bytes

        sizes = list(map(sparse_bytes, range(1, 200)))
        assert sizes[0] > 0 and sizes == sorted(sizes)

    @pytest.mark.parametrize("queries", [1, 300])
    def test_that_of_a_dense_batch_covers_all_smaller_batches(self, target, pipeline, queries):
        sizes = []
        for batch in range(1, 200):
            q, kv = (torch.empty(batch, n, 8, 128, dtype=torch.bfloat16, device="meta") for n in (queries, 30_000))
            sizes.append(rapt.explain(rapt.attention, q, kv, kv, target=target, pipeline=pipeline).workspace_bytes)
        assert sizes[0] > 0 and sizes == sorted(sizes)
