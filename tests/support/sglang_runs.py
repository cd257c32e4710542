"""A script that serves `engine_runs`' requests with SGLang's whole engine, on a GPU."""

import os

import engine_runs
from engine_runs import CONTEXT, NEW_TOKENS, TOP


def on_gpu(folder, name, backend, options):
    os.environ |= {"HF_HUB_OFFLINE": "1", "SGLANG_HOST_IP": "127.0.0.1"}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    # A file store, as torch's TCP store listens on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
    model = engine_runs.save_model(name, path := str(folder / "model"))
    if "speculative_algorithm" in options:  # it drafts for itself, so most drafts are accepted
        options |= {"speculative_draft_model_path": path}

    import sglang

    engine = sglang.Engine(
        model_path=path,
        attention_backend=backend,
        sampling_backend="pytorch",
        grammar_backend="none",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        context_length=CONTEXT,
        max_total_tokens=4 * CONTEXT,
        max_running_requests=8,
        chunked_prefill_size=256,
        cuda_graph_bs_decode=[2, 8],
        cuda_graph_bs_prefill=[64, 256],
        mem_fraction_static=0.9,  # of what is free, which the other engines change
        nccl_port=0,  # unused, but it would look for a free one on every interface
        log_level="info",
        **options,
    )
    sampling, replies, steps = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}, [], 0
    for wave in engine_runs.waves():
        results = engine.generate(input_ids=wave, sampling_params=sampling, return_logprob=True, top_logprobs_num=TOP)
        for prompt, result in zip(wave, results, strict=True):
            facts = result["meta_info"]
            likeliest = [[(token, logprob) for logprob, token, _ in step] for step in facts["output_top_logprobs"]]
            replies.append((prompt, result["output_ids"], likeliest))
            steps += facts.get("spec_verify_ct") or NEW_TOKENS
    facts = {"cached": facts["cached_tokens"], "tokens_a_step": len(replies) * NEW_TOKENS / steps}
    return engine_runs.errors(model.cuda(), replies) | facts


if __name__ == "__main__":
    engine_runs.main(on_gpu)
