"""Serves `engine_runs`' requests with vLLM. As a script, it does so on a GPU."""

import os
from unittest import mock

import engine_runs
import torch
from engine_runs import CONTEXT, NEW_TOKENS, TOP


def without_experts():
    """As `engine_runs` saves gpt-oss."""
    from vllm.model_executor.models import gpt_oss

    return mock.patch.object(gpt_oss.TransformerBlock, "mlp_cls", torch.nn.Identity)


def serve(llm, model, waves, count=NEW_TOKENS):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, logprobs=TOP)
    replies = []
    for wave in waves:
        for result in llm.generate([{"prompt_token_ids": prompt} for prompt in wave], sampling, use_tqdm=False):
            (reply,) = result.outputs
            likeliest = [[(token, own.logprob) for token, own in step.items()] for step in reply.logprobs]
            replies.append((result.prompt_token_ids, reply.token_ids, likeliest))
    layer, *_ = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    facts = {"backend": layer.attn_backend.get_name(), "cached": result.num_cached_tokens}
    return engine_runs.errors(model, replies) | facts


def on_gpu(folder, name, backend, compilation):
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    os.environ["VLLM_CACHE_ROOT"] = str(folder / "cache")
    model = engine_runs.save_model(name, folder / "model")

    from vllm import LLM
    from vllm.model_executor.models import registry
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    registry._run_in_subprocess = lambda function: function()
    # A file store, as torch's TCP store listens on every interface.
    UniProcExecutor._distributed_args = lambda self: (f"file://{folder}/store", 0, 0)
    if name == "GptOss":
        without_experts().start()
    llm = LLM(
        str(folder / "model"),
        attention_backend=backend,
        dtype="bfloat16",
        skip_tokenizer_init=True,
        max_model_len=CONTEXT,
        max_num_seqs=8,
        max_num_batched_tokens=256,  # so that every step fits a graph
        kv_cache_memory_bytes=2**28,
        gpu_memory_utilization=0.01,
        compilation_config={"cudagraph_capture_sizes": [2, 8, 64, 256]} | compilation,
    )
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        result = serve(llm, model.cuda(), engine_runs.waves())
    mode = llm.llm_engine.vllm_config.compilation_config.cudagraph_mode
    return result | {"graphs": mode.name, "replays": replay.call_count}


if __name__ == "__main__":
    engine_runs.main(on_gpu)
