"""SGLang's own ModelRunner on the CPU, with a scheduler's part done by hand."""

import dataclasses
import os
import tempfile
from functools import cache
from unittest import mock

import sglang
import torch
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.server_args import ServerArgs

import rapt.integrations.sglang

IS_OLD = sglang.__version__.startswith("0.")
DEFAULTS = {
    "device": "cpu",
    "attention_backend": "rapt",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "context_length": 96,
    "max_total_tokens": 512,
    "max_running_requests": 6,
    "chunked_prefill_size": 64,
    "mem_fraction_static": 0.9,
}


@cache
def _folder():
    folder = tempfile.TemporaryDirectory()
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder.name}/store"
    rapt.integrations.sglang.register()
    HookRegistry.apply_hooks()
    return folder


def load(path, **options):
    """A runner with its weights and pools, but no back end yet."""
    _folder()
    args = ServerArgs(model_path=str(path), **DEFAULTS | options)
    common = {"mem_fraction_static": 0.9, "gpu_id": 0, "nccl_port": 0, "server_args": args}
    is_first = not torch.distributed.is_initialized()
    if IS_OLD:
        from sglang.srt.distributed.parallel_state_wrapper import ParallelState

        groups = bootstrap._init_parallel_groups if is_first else mock.Mock()
        with mock.patch.object(bootstrap, "_init_parallel_groups", groups):
            runner = ModelRunner(ModelConfig.from_server_args(args), ps=ParallelState.trivial(), **common)
    else:
        from sglang.srt.runtime_context import SpawnRanks, publish

        publish(args, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
        config = ModelConfig.from_server_args(args)
        if is_first:
            bootstrap.init_parallel_runtime(server_args=args, device="cpu", dist_port=0)
        bootstrap.init_layer_runtime(model_config=config)
        runner = ModelRunner(config, **common)
    runner.alloc_memory_pool()
    return runner


def start(runner):
    runner.init_attention_backends()
    runner.init_cuda_graphs()
    return runner


def context(backend, step):
    """In which a layer finds its back end."""
    return forward_context(ForwardContext(attn_backend=backend), **{} if IS_OLD else {"forward_batch": step})
