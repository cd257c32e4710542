"""SGLang's own ModelRunner on the CPU, with a scheduler's part done by hand."""

import os
import tempfile
from functools import cache
from importlib.metadata import EntryPoint
from unittest import mock

import sglang
import torch
from sglang.srt import plugins
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_resources
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.draft_utils import DraftBackendFactory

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
    "cuda_graph_backend_prefill": "disabled",
}


@cache
def _folder():
    folder = tempfile.TemporaryDirectory()
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder.name}/store"
    return folder


def _load_plugin():
    entry = EntryPoint("rapt", "rapt.integrations.sglang:register", plugins.GENERAL_PLUGINS_GROUP)
    with mock.patch.object(plugins, "entry_points", lambda group: [entry] * (group == entry.group)):
        plugins.load_plugins()


_load_plugin()
# These two start GPU kernels that are no part of attention.
MHATokenToKVPool._init_kv_copy_and_warmup = ModelRunner.maybe_enable_batch_invariant_mode = lambda self: None


def arguments(path, **options):
    args = ServerArgs(model_path=str(path), **DEFAULTS | options)
    if not IS_OLD:
        args.resolve_once()
    return args


def load(path, **options):
    """A runner with its weights and pools, but no back end yet."""
    _folder()
    args = arguments(path, **options)
    common = {"mem_fraction_static": 0.9, "gpu_id": 0, "nccl_port": 0, "server_args": args}
    get_resources().expert_location_metadata = None  # the last model's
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


def load_draft(target):
    """The same model again, as its own drafter."""
    shared = {"req_to_token_pool": target.req_to_token_pool, "memory_pool_config": target.memory_pool_config}
    shared |= {"token_to_kv_pool_allocator": target.token_to_kv_pool_allocator}
    common = {"mem_fraction_static": 0.9, "gpu_id": 0, "nccl_port": 0, "server_args": target.server_args}
    runner = ModelRunner(
        target.model_config, is_draft_worker=True, **common, **shared, **{"ps": target.ps} if IS_OLD else {}
    )
    runner.alloc_memory_pool(target.memory_pool_config)
    return runner


def draft_factory(runner, topk, steps):
    return DraftBackendFactory(*[runner.server_args] if IS_OLD else [], runner, topk, steps)


def speculation(path, topk, steps=3, drafts=4):
    options = {"algorithm": "STANDALONE", "draft_model_path": path, "num_steps": steps, "eagle_topk": topk}
    return {f"speculative_{name}": value for name, value in (options | {"num_draft_tokens": drafts}).items()}


def start(runner):
    runner.init_attention_backends()
    runner.init_cuda_graphs()
    return runner


def context(backend, step):
    """In which a layer finds its back end."""
    return forward_context(ForwardContext(attn_backend=backend), **{} if IS_OLD else {"forward_batch": step})
