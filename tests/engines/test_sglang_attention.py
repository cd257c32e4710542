"""Each kind of step and of layer, through SGLang's own pools, layers and batches, against the oracle."""

# ruff: noqa: E402

from types import SimpleNamespace
from unittest import mock

import oracle
import pytest
import torch
from sglang_imports import import_or_skip

import_or_skip()

from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.speculative import eagle_utils
from sglang_engine import context, draft_factory, load, load_draft, speculation
from sglang_layers import Layers, attention_layers
from sglang_models import checkpoint
from sglang_steps import Graph, Requests, forward_batch

import rapt
from rapt.integrations.sglang.batch import BatchReader

WINDOW = {"window": (7, 0)}
# The model, and what the oracle is told of its layers.
PLAIN = "Llama", [{}, {}]
CAPPED = "Gemma2", [{"softcap": 2.0, "scale": 24**-0.5} | own for own in (WINDOW, {})]
HYBRID = "GptOss", [{"sinks": torch.tensor([9.0, -1.0, 4.0, 6.0])} | own for own in (WINDOW, {})]
CHUNKED = "Llama4", [{"chunk": 8}] * 3 + [{}]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def engine(model, change=lambda layer: None, **options):
    runner = load(checkpoint(model[0]), **options)
    for layer in attention_layers(runner):
        change(layer)
    runner.init_attention_backends()
    return runner, Requests(runner), Layers(runner, model[1])


def serve(runner, requests, layers, after_each=lambda: None):
    """Graphs of two sizes share their buffers, and eager steps come between their replays."""
    runner.attn_backend.init_cuda_graph_state(4, 4)
    graphs = {size: Graph(runner, runner.attn_backend, "DECODE", size, layers.forward) for size in (4, 2)}
    for mode, counts, size in [
        ("EXTEND", {2: 31, 5: 1, 6: 15}, None),
        ("DECODE", {6: 1, 2: 1, 5: 1}, 4),
        ("MIXED", {1: 7, 5: 18, 2: 1, 6: 1}, None),
        ("DECODE", {1: 1}, 2),
        ("DECODE", {1: 1, 2: 1, 5: 1}, None),
        ("DECODE", {1: 1, 2: 1, 5: 1, 6: 1}, 4),
    ]:
        layers.run(requests.step(mode, counts, host_lengths=len(counts) != 1), counts, graphs.get(size), size)
        after_each()


@pytest.mark.parametrize(
    ("model", "page_size", "dtype"),
    [
        (PLAIN, 1, "float32"),
        (PLAIN, 16, "bfloat16"),
        (CAPPED, 1, "float16"),
        (CHUNKED, 1, "float32"),
        (CHUNKED, 8, "float32"),
    ],
)
def test_steps(model, page_size, dtype):
    serve(*engine(model, page_size=page_size, dtype=dtype))


@pytest.mark.parametrize("page_size", [1, 4])
def test_a_hybrid_pool_whose_old_pages_are_freed(page_size):
    runner, requests, layers = engine(HYBRID, page_size=page_size)
    assert isinstance(runner.token_to_kv_pool, SWAKVPool)

    def free():
        for row, length in enumerate(requests.lengths):
            requests.free_window(row, length - 7)

    serve(runner, requests, layers, free)


def test_a_head_major_pool(monkeypatch):
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", "1")
    runner, requests, layers = engine(PLAIN, page_size=4)
    assert runner.token_to_kv_pool.get_key_buffer(0).shape[1:] == (2, 4, 64)
    serve(runner, requests, layers)


@pytest.mark.parametrize("name", ["fp8_e4m3", "fp8_e5m2"])
def test_fp8_caches(name):
    def add_scales(layer):
        """As a checkpoint gives them, and as a file of scales does."""
        kind = torch.tensor if layer.layer_id else float
        layer.k_scale, layer.v_scale = kind(0.25), kind(2.0 ** -(4 + layer.layer_id))

    runner, requests, layers = engine(PLAIN, add_scales, kv_cache_dtype=name)
    assert runner.token_to_kv_pool.get_key_buffer(0).itemsize == 1
    serve(runner, requests, layers)


def test_fp8_queries_take_fp8_products():
    runner, requests, layers = engine(PLAIN, kv_cache_dtype="fp8_e4m3", dtype="bfloat16")
    runner.attn_backend.init_forward_metadata(step := requests.step("EXTEND", {3: 31, 1: 6}))
    inputs = [(q.to(torch.float8_e4m3fn), k, v) for q, k, v in layers.draw(37)]
    widened = layers.forward(step, [(q.bfloat16(), k, v) for q, k, v in inputs])
    runner.attn_backend.init_forward_metadata(step)
    for found, expected in zip(layers.forward(step, inputs), widened, strict=True):
        assert found.dtype == torch.bfloat16
        assert 0.004 < (found - expected).norm() / expected.norm() < 0.035


def test_an_encoder_sees_both_ways():
    def unmask(layer):
        layer.attn_type = AttentionType.ENCODER_ONLY
        layer.sliding_window_size = 3 if layer.layer_id else -1

    _, requests, layers = engine(("Llama", [{"causal": False}, {"causal": False, "window": (3, 3)}]), unmask)
    layers.run(requests.step("EXTEND", counts := {3: 11, 1: 6}), counts)


def test_keys_that_are_in_the_cache_already_and_a_piecewise_graphs_output():
    runner, requests, layers = engine(HYBRID)
    step = requests.step("EXTEND", {3: 11, 1: 6})
    runner.attn_backend.init_forward_metadata(step)
    inputs = layers.draw(17)
    results = layers.forward(step, inputs)
    layer, (q, k, v), sinks = layers.layers[0], inputs[0], HYBRID[1][0]["sinks"]
    with context(runner.attn_backend, step):
        assert torch.equal(layer(q, None, None, step, sinks=sinks), results[0])
        step._attn_output = torch.empty_like(q)
        layer(q, k + 1, v + 1, step, save_kv_cache=False, sinks=sinks)
    assert torch.equal(step._attn_output, results[0])


def test_rows_that_pad_a_step_after_it_is_read():
    runner, requests, layers = engine(HYBRID)
    step = requests.step("DECODE", {3: 1, 1: 1})
    runner.attn_backend.init_forward_metadata(step)
    slots, step.out_cache_loc = step.out_cache_loc, torch.nn.functional.pad(step.out_cache_loc, (0, 2))
    results = layers.forward(step, inputs := layers.draw(4))
    layers.check(inputs, results, slots, slots[:, None], [1, 1])
    assert not any(result[2:].any() for result in results)


def test_a_replay_reads_nothing_that_the_scheduler_may_rewrite():
    runner, requests, layers = engine(HYBRID)
    runner.attn_backend.init_cuda_graph_state(2, 2)
    graph = Graph(runner, runner.attn_backend, "DECODE", 2, layers.forward)
    layers.run(requests.step("EXTEND", counts := {1: 12, 2: 5}), counts)
    step, inputs = requests.step("DECODE", {1: 1, 2: 1}), layers.draw(2)
    slots = [requests.slots(row, 0, requests.lengths[row]) for row in (1, 2)]
    shared = requests.table, runner.token_to_kv_pool.full_to_swa_index_mapping
    results = graph.replay(step, inputs, after_reading=lambda: [table.zero_() for table in shared])
    layers.check(inputs, results, step.out_cache_loc, slots, [1, 1])


def test_like_layers_share_one_plan_in_a_step():
    _, requests, layers = engine(CHUNKED)
    with mock.patch.object(rapt, "plan_paged", wraps=rapt.plan_paged) as plan:
        layers.run(requests.step("EXTEND", counts := {1: 12}), counts)
    assert (len(layers.layers), plan.call_count) == (4, 2)


@pytest.mark.parametrize("mode", ["EXTEND", "DECODE", "TARGET_VERIFY"])
def test_reading_a_batch_never_waits_for_the_device(mode):
    """A meta tensor has no values to wait for."""
    runner, requests, _ = engine(HYBRID, **speculation(checkpoint("GptOss"), 2))
    step = requests.step(mode, {1: 1 if mode == "DECODE" else 4}, spec_info=drafts(torch.ones(16), 4))
    for owner in (step, step.spec_info, runner.req_to_token_pool, runner.token_to_kv_pool):
        tensors = {name: x for name, x in vars(owner).items() if isinstance(x, torch.Tensor) and "cpu" not in name}
        vars(owner).update({name: x.to("meta") for name, x in tensors.items()})
    assert BatchReader(runner).read(step).window_table.is_meta


def test_the_deterministic_mode_asks_for_invariant_bits():
    runner, requests, layers = engine(PLAIN, enable_deterministic_inference=True, dtype="bfloat16")
    with mock.patch.object(rapt, "plan_paged", wraps=rapt.plan_paged) as plan:
        inputs, results = layers.draw(40), []
        for counts, rows in [({1: 40}, slice(40)), ({2: 39}, slice(39)), ({2: 1}, slice(39, 40))]:
            step = requests.step("DECODE" if rows.start else "EXTEND", counts)
            runner.attn_backend.init_forward_metadata(step)
            results.append(layers.forward(step, [[x[rows] for x in own] for own in inputs])[0])
    assert torch.equal(results[0], torch.cat(results[1:]))
    assert [call.kwargs["invariant"] for call in plan.call_args_list] == [True] * 3


def tree(parents):
    mask = torch.eye(len(parents), dtype=torch.bool)
    for node, parent in enumerate(parents[1:], 1):
        mask[node] |= mask[parent]
    return mask


def drafts(mask, width):
    return SimpleNamespace(custom_mask=mask, draft_token_num=width, draft_token=torch.zeros(width))


@pytest.mark.parametrize(
    ("model", "page_size", "topk", "layout"),
    [
        (HYBRID, 1, 2, "FULL_MASK"),
        (CAPPED, 16, 2, "FULL_MASK"),
        (PLAIN, 1, 2, "QLEN_ONLY"),
        (HYBRID, 4, 1, None),
        (CHUNKED, 1, 1, None),
    ],
)
def test_verification(model, page_size, topk, layout, monkeypatch):
    monkeypatch.setattr(eagle_utils, "default_tree_mask_mode", lambda: eagle_utils.TreeMaskMode[layout])
    runner, requests, layers = engine(model, page_size=page_size, **speculation(checkpoint(model[0]), topk, 4, 5))
    backend, shapes = runner.attn_backend, [[0, 0, 0, 1, 2], [0, 0, 1, 1, 3], [0, 0, 0, 0, 3]]
    assert (backend.verify_mask is None) if topk > 1 else not backend.verify_mask.is_read
    backend.init_cuda_graph_state(4, 20)
    graph = Graph(runner, backend, "TARGET_VERIFY", 4, layers.forward, 5, spec_info=drafts(torch.ones(120), 5))
    layers.run(requests.step("EXTEND", counts := {1: 14, 4: 3, 2: 30}), counts)

    for rows, own in [((1, 4, 2), None), ((2, 1, 4), graph), ((4, 2), graph)]:
        trees, flat = None, None
        if topk > 1:
            trees = [tree(parents) for parents in shapes[-len(rows) :]]
            older = [requests.lengths[row] if layout == "FULL_MASK" else 0 for row in rows]
            padded = (torch.nn.functional.pad(x, (n, 0), value=True) for x, n in zip(trees, older, strict=True))
            flat = torch.cat([x.flatten() for x in padded])
        counts, late = dict.fromkeys(rows, 5), {}
        step = requests.step("TARGET_VERIFY", counts, spec_info=drafts(flat, 5), host_lengths=False)
        if len(rows) == 2 and topk > 1:  # the batch is read before the drafts are there
            step.spec_info, real = drafts(torch.ones_like(flat), 5), step.spec_info
            late = {"after_reading": lambda real=real: backend.update_verify_buffers_to_fill_after_draft(real, 4)}
        layers.run(step, counts, own, own and 20, trees, **late)
        for row in rows:
            requests.lengths[row] += 2


def test_verification_without_a_graph_or_without_drafts(monkeypatch):
    monkeypatch.setattr(eagle_utils, "default_tree_mask_mode", lambda: eagle_utils.TreeMaskMode.QLEN_ONLY)
    runner, requests, layers = engine(PLAIN, **speculation(checkpoint("Llama"), 2))
    layers.run(requests.step("EXTEND", counts := {1: 9}), counts)
    own = tree([0, 0, 0, 1])
    step = requests.step("TARGET_VERIFY", counts := {1: 4}, spec_info=drafts(own.flatten(), 4))
    runner.attn_backend.update_verify_buffers_to_fill_after_draft(step.spec_info, None)  # before the batch is read
    layers.run(step, counts, trees=[own])

    step.spec_info = drafts(own.new_empty(0), 4)  # an idle data-parallel rank's
    runner.attn_backend.init_forward_metadata(step)
    assert all(result.isfinite().all() for result in layers.forward(step))


def sglangs_draft_slots(table, rows, lens, topk, steps, page_size):
    """[step][branch]: the slots that SGLang's own kernel lists, in Triton's interpreter."""
    from sglang.kernels.ops.speculative.cache_locs import generate_draft_decode_kv_indices as kernel
    from triton import language as tl
    from triton.runtime.interpreter import InterpretedFunction

    slots, offsets = torch.zeros(steps, 1024, dtype=torch.int64), torch.zeros(steps, 17, dtype=torch.int32)
    tensors = rows, table, lens, slots, offsets, lens.repeat_interleave(topk)
    # The jit functions that it calls would want a GPU.
    plain = {
        "sum": lambda x: tl.reduce(x, 0, tl.standard._sum_combine),
        "cdiv": lambda a, b: -(-a.handle.data.item() // b),
    }
    inlined = mock.patch.object(type(kernel), "__call__", lambda helper, *args, **kwargs: helper.fn(*args, **kwargs))
    with mock.patch.multiple(tl, **plain), inlined:
        InterpretedFunction(kernel.fn)[steps, len(rows), topk](*tensors, table.shape[1], 1024, 17, 4, 4, 16, page_size)
    ends = offsets[:, 1 : len(rows) * topk + 1].tolist()
    return [own.tensor_split(end)[:-1] for own, end in zip(slots, ends, strict=True)]


@pytest.mark.parametrize(("page_size", "topk"), [(1, 1), (1, 3), (4, 1), (4, 3)])
def test_drafting(page_size, topk):
    steps, options = 3, speculation(checkpoint("Gemma2"), topk) | {"disable_hybrid_swa_memory": True}
    runner = load_draft(load(checkpoint("Gemma2"), page_size=page_size, **options))
    factory, requests, layers = draft_factory(runner, topk, steps), Requests(runner), Layers(runner, CAPPED[1])
    drafter, runner.attn_backend = factory.create_decode_backend(), factory.create_draft_extend_backend()

    def draft(step, inputs=None):
        every, results = step.out_cache_loc, []
        for i, slots in enumerate(eagle_utils.per_step_draft_out_cache_loc(every, step.batch_size, topk, steps)[:-1]):
            step.out_cache_loc = slots
            results.append(layers.forward(step, inputs and inputs[i], drafter.attn_backends[i]))
        step.out_cache_loc = every
        return results

    drafter.init_cuda_graph_state(4, 4 * topk)
    graph = Graph(runner, drafter, "DECODE", 4, draft, topk, topk * steps)
    layers.run(requests.step("EXTEND", counts := {1: 14, 4: 3, 2: 8}), counts)
    for is_replayed in (False, True):
        rows, lens = torch.tensor([*counts]), torch.tensor([requests.lengths[row] for row in counts])
        for row in counts:
            requests.slots(row, requests.lengths[row], 32)
        listed = sglangs_draft_slots(requests.table, rows, lens, topk, steps, page_size)
        new = torch.stack([branch[-steps:] for branch in listed[-1]])
        for length, branch in zip(lens.repeat_interleave(topk).tolist(), listed[0], strict=True):
            # SGLang copies the unfinished page to the start of each branch.
            tail = torch.arange(-(length % page_size), 0)
            for layer in layers.layers:
                for buffer in runner.token_to_kv_pool.get_kv_buffer(layer.layer_id):
                    buffer[branch[-1] + tail] = buffer[branch[tail - 1]]
        step = forward_batch(runner, graph.mode, rows, lens, new.flatten(), lens.repeat_interleave(topk))
        inputs = [layers.draw((4 if is_replayed else 3) * topk) for _ in range(steps - 1)]
        if not is_replayed:
            drafter.init_forward_metadata(step)
        for i, results in enumerate(graph.replay(step, inputs) if is_replayed else draft(step, inputs)):
            layers.check(inputs[i], results, new[:, i], listed[i], [1] * len(new))
        layers.run(requests.step("DRAFT_EXTEND_V2", counts := dict.fromkeys(counts, 5), host_lengths=False), counts)


@pytest.mark.parametrize("cache", ["auto", "fp8_e4m3"])
def test_a_latent_row_may_come_in_two_parts(cache):
    runner = load(checkpoint("DeepseekV3"), kv_cache_dtype=cache)
    runner.init_attention_backends()
    layer, step = runner.model.model.layers[1].self_attn.attn_mqa, Requests(runner).step("EXTEND", {1: 20})
    runner.attn_backend.init_forward_metadata(step)
    q, k = torch.randn(20, 4, 160), torch.randn(20, 1, 160)
    with context(runner.attn_backend, step):
        out = layer(q[..., :96], k[..., :96], k[..., :96], step, q_rope=q[..., 96:], k_rope=k[..., 96:])
    k = k.to(runner.kv_cache_dtype).float()
    oracle.assert_matches(out.view(20, 4, 96), None, q, k, k[..., :96], causal=True, scale=layer.scaling, peaked=True)
