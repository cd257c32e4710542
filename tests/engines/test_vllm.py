"""vLLM's engine on Rapt gives transformers' tokens and log-probabilities, for tiny models with peaked scores."""

from types import SimpleNamespace

import engine_runs
import oracle
import pytest
import torch
import transformers
import vllm_on_cpu
import vllm_runs
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm_on_cpu import engine, generate

import rapt
from rapt.integrations._step_plans import StepPlans

SMALL = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 256,
    "initializer_range": 0.2,
}
DECODER = SMALL | {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 32}
LATENT = {"kv_lora_rank": 256, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 64, "v_head_dim": 24}
CONFIGS = {
    "llama": transformers.LlamaConfig(**DECODER),
    "gemma2": transformers.Gemma2Config(
        **DECODER, sliding_window=20, attn_logit_softcapping=3.0, query_pre_attn_scalar=20
    ),
    "bloom": transformers.BloomConfig(n_layer=2, n_head=4, hidden_size=64, vocab_size=256, initializer_range=0.2),
    "deepseek": transformers.DeepseekV3Config(
        **SMALL, **LATENT, intermediate_size=64, num_key_value_heads=4, first_k_dense_replace=2
    ),
}


def saved(config, path, kind=transformers.AutoModelForCausalLM):
    model = kind.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(path)
    return model


def text(length):
    return torch.randint(3, 256, (length,)).tolist()


@torch.no_grad()
def assert_follows(model, results, tolerance=2e-4):
    for result in results:
        reply, prompt = result.outputs[0], list(result.prompt_token_ids)
        tokens = torch.tensor(reply.token_ids)
        expected = model(torch.tensor([prompt + tokens.tolist()])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        found = torch.tensor([step[token].logprob for token, step in zip(reply.token_ids, reply.logprobs, strict=True)])
        assert expected.argmax(-1).tolist() == tokens.tolist()
        torch.testing.assert_close(found, expected.amax(-1), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", CONFIGS)
def test_chunked_prefill_mixed_steps_and_a_cached_prefix(name, tmp_path):
    model, shared = saved(CONFIGS[name], tmp_path), text(40)
    with engine(tmp_path, enable_prefix_caching=True, enable_chunked_prefill=True) as llm:
        results = generate(llm, [text(1), text(17), shared + text(5), text(130)], 4)
        results += generate(llm, [shared + text(9)], 3)
    assert results[-1].num_cached_tokens == 32
    assert_follows(model, results, 2e-3 if name == "bloom" else 2e-4)  # their GELUs differ


def test_gpt_oss_as_the_gpu_tests_serve_it(tmp_path):
    model = engine_runs.save_model("GptOss", tmp_path)
    with vllm_runs.without_experts(), engine(tmp_path, max_num_batched_tokens=96, enable_prefix_caching=True) as llm:
        result = vllm_runs.serve(llm, model, engine_runs.waves([2, 140]), 2)
    assert result["worst"] < 2e-3 and result["cached"] == 64


def test_latent_decode_gives_its_lse_and_may_have_a_draft_without_mla(tmp_path):
    saved(CONFIGS["deepseek"], tmp_path)
    with engine(tmp_path) as llm:
        layer, *_ = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
        with set_current_vllm_config(llm.llm_engine.vllm_config):  # as a Llama-shaped draft is built
            assert not Attention(4, 32, 0.1, prefix="draft.0.attn").attn_backend.is_mla()
    layer.impl.need_to_return_lse_for_decode, layer._k_scale = True, torch.tensor(0.5)
    q, cache = torch.randn(1, 8, 320), torch.randn(2, 16, 320).to(torch.float8_e4m3fn)
    step = SimpleNamespace(plans=StepPlans(torch.tensor([[0, 1]]), torch.tensor([21])))
    out, lse = layer.impl.forward_mqa(q.split([256, 64], -1), cache, step, layer)
    rows = cache.float().flatten(0, 1)[:21, None] * layer._k_scale
    oracle.assert_matches(out, lse, q, rows, rows[..., :256], scale=layer.scale)


def test_a_transformers_model_sets_its_own_scale(tmp_path):
    model = saved(transformers.GraniteConfig(**DECODER, attention_multiplier=1 / 16), tmp_path)
    model.model.do_not_compile = True  # vLLM is about to decorate its class
    with engine(tmp_path, model_impl="transformers") as llm:
        assert_follows(model, generate(llm, [text(20)], 3))


def test_an_encoder(tmp_path):
    config = transformers.BertConfig(**SMALL, intermediate_size=64, architectures=["BertModel"])
    model, prompts = saved(config, tmp_path, transformers.AutoModel), [text(30), text(1), text(9)]
    transformers.BertTokenizer().save_pretrained(tmp_path)
    with engine(tmp_path, runner="pooling", max_model_len=48, skip_tokenizer_init=False) as llm:
        results = llm.embed([{"prompt_token_ids": prompt} for prompt in prompts], use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        expected = torch.nn.functional.normalize(model(torch.tensor([prompt])).last_hidden_state[0, 0], dim=0)
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), expected, atol=1e-4, rtol=0)


def test_a_step_is_planned_once_for_each_kind_of_layer(tmp_path, monkeypatch):
    config = transformers.Gemma2Config(**DECODER | {"num_hidden_layers": 6}, sliding_window=20)
    saved(config, tmp_path)
    made, plan_paged = [], rapt.plan_paged
    with engine(tmp_path) as llm:
        monkeypatch.setattr(rapt, "plan_paged", lambda *args, **own: made.append(own) or plan_paged(*args, **own))
        generate(llm, [text(30)], 3)
    assert sorted((own["q_offsets"] is None, own["window"][0] or 0) for own in made) == sorted(
        (is_decode, left) for is_decode in (False, True, True) for left in (0, 19)
    )


def test_smollm2_gives_transformers_greedy_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chats = [
        [{"role": "user", "content": question}] for question in ("What is the capital of France?", "Count to ten.")
    ]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    with engine(name, kv_cache_memory_bytes=2**25) as llm:
        results = generate(llm, prompts, 8)
    assert "Paris" in tokenizer.decode(results[0].outputs[0].token_ids)
    assert_follows(model, results)


def test_another_release_is_refused_by_name(tmp_path, monkeypatch):
    saved(CONFIGS["llama"], tmp_path)
    monkeypatch.setattr("vllm.__version__", "0.31.0")
    vllm_on_cpu.forget_selected_backends()
    with pytest.raises(rapt.UnsupportedError, match=r"0\.31\.0.*0\.26 and 0\.36"), engine(tmp_path):
        pass
