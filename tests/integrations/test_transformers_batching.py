"""Continuous batching with attn_implementation="paged|rapt"."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from tiny_models import CPU, DECODERS, EXACT, Setting, build, record, release, tokens
from torch._subclasses import FakeTensorMode

import rapt
from rapt.ops.plan_metadata import Watch

NEW_TOKENS = 6
# The first two prompts share blocks, and the longer ones are cut into chunks, which meet other requests' decoding.
PROMPTS = [tokens(1, 21)[0].tolist(), tokens(1, 21)[0, :18].tolist(), [5, 9], tokens(1, 7)[0].flip(0).tolist()]


def generate_batch(model, prompts=PROMPTS, page_size=4, **options):
    from transformers import ContinuousBatchingConfig, GenerationConfig

    sizes = {
        "block_size" if release() < (5, 18) else "page_size": page_size,
        "num_blocks": 64,
        "max_batch_tokens": 12,
        "return_logprobs": True,
    }
    results = model.generate_batch(
        prompts,
        GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(**sizes | options),
    )
    assert [result.error for result in results.values()] == [None] * len(prompts)
    return list(results.values())


def assert_greedy(results, judge, slack=1e-4):
    """Each token is the likeliest by a plain eager pass over its sequence, and has the log-probability of that pass."""
    for result in results:
        new = torch.tensor(result.generated_tokens, device=judge.device)
        ids = torch.tensor([result.prompt_ids + result.generated_tokens], device=judge.device)
        with torch.no_grad():
            scores = judge(ids).logits[0, -NEW_TOKENS - 1 : -1].log_softmax(-1)
        chosen = scores.gather(1, new[:, None])[:, 0]
        assert len(new) == NEW_TOKENS and (scores.amax(-1) - chosen <= 2 * slack).all()
        torch.testing.assert_close(torch.tensor(result.logprobs), chosen.cpu(), atol=slack, rtol=0)


@pytest.mark.parametrize("setting", EXACT)
@pytest.mark.parametrize("kind", DECODERS)
def test_the_tokens_are_eager_s(kind, setting):
    assert_greedy(generate_batch(build(kind, setting, "paged|rapt")), build(kind, setting, "eager"))


def test_the_plain_name_serves_and_is_kept(monkeypatch):
    calls, model = record(monkeypatch), build("llama")
    if release() < (5, 19):
        monkeypatch.setattr(model, "_supports_flash_attn", False)  # or an installed FlashAttention is preferred
    assert_greedy(generate_batch(model, PROMPTS[2:]), build("llama", CPU, "eager"))
    assert calls and model.config._attn_implementation == "rapt"


def test_the_cache_is_read_in_place_with_one_plan_a_step(monkeypatch):
    calls, steps = record(monkeypatch), []
    monkeypatch.setattr(torch, "index_select", None)  # with which transformers copies keys out
    model = build("llama", Setting("cpu", torch.bfloat16), "paged|rapt", num_hidden_layers=3)
    model.register_forward_pre_hook(lambda _, args, inputs: steps.append(inputs), with_kwargs=True)
    generate_batch(model, page_size=16)

    calls, steps = without_probe(calls), [step for step in steps if "write_index" in step]
    assert [call.fn.__name__ for call in calls] == ["plan_paged"] * len(steps)
    decoding = [step.get("max_length_q", step.get("max_seqlen_q")) == 1 for step in steps]
    for call, step, decodes in zip(calls, steps, decoding, strict=True):
        pool = step["cache"].key_cache[0] if release() < (5, 18) else step["cache"].cache_tensor
        assert call.args[1].data_ptr() == pool.data_ptr()
        assert call.explain().pipeline == ("portable.forward" if decodes else "hopper.forward")
    assert set(decoding) == {True, False}


@torch.inference_mode()
def test_a_step_is_scheduled_once_in_inference_mode(monkeypatch):
    if release() < (5, 19):
        pytest.skip("the thread that generates does not inherit inference mode")
    calls, scheduled, schedule = record(monkeypatch), [], Watch.note_scheduled
    monkeypatch.setattr(Watch, "note_scheduled", lambda *args: scheduled.append(schedule(*args)))
    assert_greedy(generate_batch(build("llama")), build("llama", CPU, "eager"))
    assert len(scheduled) == len(without_probe(calls)) > 0


def without_probe(calls):
    """Newer releases first run the model once, to learn the shapes of its keys."""
    return list(itertools.dropwhile(lambda call: call.fn.__name__ == "attention", calls))


def test_a_sliding_layer_decodes_in_place(monkeypatch):
    calls = record(monkeypatch)
    generate_batch(build("gemma2", CPU, "paged|rapt"), PROMPTS[3:])
    names = [call.fn.__name__ for call in without_probe(calls)]
    assert names == ["varlen_attention", "plan_paged"] + ["plan_paged"] * 2 * (NEW_TOKENS - 1)


def test_other_implementations_batch_as_before():
    assert_greedy(generate_batch(build("llama", CPU, "paged|eager"), PROMPTS[2:]), build("llama", CPU, "eager"))


def test_other_implementations_keep_whatever_arguments_their_cache_takes():
    pytest.importorskip("transformers")
    from rapt.integrations.transformers.paged_cache import _deferring_to_rapt

    cache = SimpleNamespace(config=SimpleNamespace(_attn_implementation="sdpa"))
    assert _deferring_to_rapt(lambda self, k, v, *, scale: (k, v, scale))(cache, 1, 2, scale=3) == (1, 2, 3)


def test_a_latent_cache():
    if release() < (5, 25):
        pytest.skip("transformers has no latent paged cache")
    latent = {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "first_k_dense_replace": 2}
    latent |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16, "head_dim": 8}
    assert_greedy(generate_batch(build("deepseek_v3", **latent)), build("deepseek_v3", CPU, "eager", **latent))


def test_a_cache_of_an_unknown_release_is_refused_by_version():
    transformers = pytest.importorskip("transformers")
    layer, x = build("llama").model.layers[0].self_attn, torch.zeros(1, 2, 3, 64)
    with pytest.raises(rapt.UnsupportedError, match=rf"transformers {transformers.__version__} .* 5\.17 to 5\.27"):
        transformers.AttentionInterface()["rapt"](layer, x, x, x, None, cache=object(), write_index=[])


def test_padded_and_compiled_steps():
    from transformers import CompileConfig

    # Without a GPU, the first thread to use fake tensors lends torch a CUDA stub for ever, so it must not end.
    with FakeTensorMode():
        pass
    torch.compiler.reset()
    config = CompileConfig(fullgraph=True, dynamic=True, backend="eager", mode=None)
    intervals = {"q_padding_interval_size": 12, "kv_padding_interval_size": 256, "use_cuda_graph": False}
    results = generate_batch(build("gemma2", CPU, "paged|rapt"), varlen_compile_config=config, **intervals)
    assert_greedy(results, build("gemma2", CPU, "eager"))


@pytest.fixture
def finished_resets(monkeypatch):
    """transformers clears its inputs on the default stream, and copies the first batch in on one that does not wait.

    While other processes hold the GPU, the clearing can come second. That batch's keys are then never written.
    """
    from transformers.generation.continuous_batching.continuous_api import ContinuousBatchingManager

    if release() >= (5, 19):
        return
    start = ContinuousBatchingManager._create_batch_processor

    def start_and_wait(manager):
        processor = start(manager)
        torch.cuda.synchronize()
        return processor

    monkeypatch.setattr(ContinuousBatchingManager, "_create_batch_processor", start_and_wait)


@pytest.mark.gpu
@pytest.mark.usefixtures("finished_resets")
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
@pytest.mark.parametrize(("dtype", "slack"), [(torch.float32, 1e-4), (torch.float16, 0.05)])
def test_on_a_gpu_with_cuda_graphs(dtype, slack, kind, graphs):
    setting = Setting("cuda", dtype)
    model = build(
        kind, setting, "paged|rapt", **({"experts_implementation": "batched_mm"} if kind == "gpt_oss" else {})
    )
    results = generate_batch(model, page_size=16, use_cuda_graph=graphs, use_async_batching=graphs)
    assert_greedy(results, build(kind, setting, "eager").float(), slack)


def test_a_plain_forward_pass_under_the_paged_name():
    model = build("llama", CPU, "paged|rapt")
    if release() >= (5, 19):  # which drops the prefix
        assert torch.equal(model(tokens(1, 3)).logits, build("llama")(tokens(1, 3)).logits)
        return
    with pytest.raises(rapt.UnsupportedError, match="got no paged cache"):
        model(tokens(1, 3))
