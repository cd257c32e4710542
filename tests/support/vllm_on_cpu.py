"""Runs the real vLLM on a CPU, from its CUDA wheel: its scheduler, cache manager, model runner and models.

Its Triton kernels are interpreted, and PyTorch stands in for its few CUDA operators. That holds for the whole process.
"""

import gc
import os
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "TORCHDYNAMO_DISABLE": "1",
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then keeps Triton, though it finds no driver
    "TRITON_INTERPRET": "1",
}
sys.path.append(str(Path(__file__).parents[1] / "engines" / "cpu_platform"))

import fp8_pools
import interpreter
import torch
import triton
from triton.runtime.interpreter import InterpretedFunction

# Triton keeps the setting. Rapt goes by the variable, and so takes its quicker torch back end.
triton.knobs.runtime.interpret = True
del os.environ["TRITON_INTERPRET"]
interpreter.hasten()

import vllm
from vllm import LLM, SamplingParams, _custom_ops
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.models import registry
from vllm.v1 import kv_cache_interface
from vllm.v1.attention import selector
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.sample.ops import topk_topp_sampler

PLAIN_OPERATORS = {"mode": 0, "custom_ops": ["none"]}
IS_OLDEST = vllm.__version__.startswith("0.26")
cache_spec = kv_cache_interface.FullAttentionSpec if IS_OLDEST else kv_cache_interface.AttentionSpec


def _compute_slots(offsets, positions, table, slots, page_size):
    request = torch.repeat_interleave(offsets.diff().long())
    position = positions[: len(request)]
    slots[: len(request)] = table[request, position // page_size] * page_size + position % page_size


def _write_latent(latent, rotary, cache, slots, kv_cache_dtype, **_):
    rows, slots = torch.cat([latent, rotary], -1)[: len(slots)][slots >= 0], slots[slots >= 0]
    if kv_cache_dtype == "fp8_ds_mla":
        rows = fp8_pools.pool_of(rows, "dsv32", 1, powers_of_two=False)[0][:, 0]
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows


def _gather_latent(*, src_cache, dst, block_table, cu_seq_lens, seq_starts, **_):
    for table, start, first, end in zip(block_table, seq_starts, cu_seq_lens, cu_seq_lens[1:], strict=False):
        position = start + torch.arange(end - first)
        dst[first:end] = src_cache[table[position // src_cache.shape[1]], position % src_cache.shape[1]]


class _Unpinned(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.pin_memory:
            return args[0]
        return function(*args, **{name: value for name, value in (kwargs or {}).items() if name != "pin_memory"})


def _plain_linear(layer, *_, **__):
    layer.cpu_linear = torch.nn.functional.linear


for _name in "init_cpu_memory_env silu_and_mul gelu_and_mul gelu_tanh_and_mul gelu_new".split():  # never needed
    setattr(torch.ops._C, _name, lambda *args: None)
torch.ops._C.compute_slot_mapping_kernel_impl = _compute_slots
_custom_ops.concat_and_cache_mla, _custom_ops.gather_and_maybe_dequant_cache = _write_latent, _gather_latent
layer_utils.dispatch_cpu_unquantized_gemm = _plain_linear
# vLLM 0.36 counts a kernel's.
InterpretedFunction.constexprs = property(lambda self: triton.JITFunction(self.fn).constexprs)
topk_topp_sampler.HAS_TRITON = False  # the interpreter fails on that kernel
# On a CPU, vLLM ignores this setting.
mla_attention.get_mla_prefill_backend = lambda config: MLAPrefillBackendEnum(
    config.attention_config.mla_prefill_backend
).get_class()
gc.collect = lambda *_: 0  # it takes half of the time
# It would inspect each model's class in a new process.
registry._run_in_subprocess = lambda function: function()


@contextmanager
def engine(path, **options):
    """Small steps, so that prompts are cut into chunks and share steps with decodes."""
    defaults = {
        "attention_backend": "CUSTOM",
        "dtype": "float32",
        "skip_tokenizer_init": True,
        "block_size": 16,
        "max_num_seqs": 4,
        "max_model_len": 192,
        "max_num_batched_tokens": 48,
        "kv_cache_memory_bytes": 2**23,
        "enforce_eager": True,
        "disable_log_stats": True,
        "compilation_config": PLAIN_OPERATORS,
    }
    with tempfile.TemporaryDirectory() as folder:
        # A file store, as torch's TCP store listens on every interface.
        UniProcExecutor._distributed_args = lambda self: (f"file://{folder}/store", 0, 0)
        with ExitStack() as stack:
            if IS_OLDEST:  # its MLA pins memory on any platform
                stack.enter_context(_Unpinned())
            stack.callback(cleanup_dist_env_and_memory)
            llm = LLM(str(path), **defaults | options)
            stack.callback(llm.llm_engine.engine_core.shutdown)
            yield llm


def generate(llm, prompts, count):
    """vLLM's results, with greedy tokens and their log-probabilities."""
    sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, logprobs=0)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)


def forget_selected_backends():
    selector._cached_get_attn_backend.cache_clear()
