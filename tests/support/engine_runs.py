"""Whole engines on models with real attention shapes, each in a process of its own, against transformers in fp32."""

import copy
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import torch
import transformers

HIDDEN, VOCABULARY, CONTEXT = 512, 1024, 2048
LENGTHS, NEW_TOKENS, TOP = (1, 2, 15, 16, 17, 63, 130, 257, 700, 1500), 20, 8
TIMEOUT = 300  # seconds, for all of a module's engines
_COMMON = {"hidden_size": HIDDEN, "intermediate_size": HIDDEN, "vocab_size": VOCABULARY, "num_hidden_layers": 2}
_COMMON |= {"max_position_embeddings": CONTEXT, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_COMMON |= {"initializer_range": 1.5 * HIDDEN**-0.5}  # scores have a deviation of over 2
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 2.0, "original_max_position_embeddings": CONTEXT // 2}
_SHAPES = {
    "Llama": {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
    "Gemma2": {
        **{"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256, "sliding_window": 100},
        **{"attn_logit_softcapping": 5.0, "final_logit_softcapping": None, "hidden_act": "gelu_pytorch_tanh"},
    },
    "GptOss": {
        **{"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128},
        **{"num_local_experts": 1, "num_experts_per_tok": 1},
        "rope_parameters": _YARN | {"beta_fast": 32.0, "beta_slow": 1.0},
    },
    "DeepseekV3": {
        **{"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None, "first_k_dense_replace": 2},
        **{"moe_layer_freq": 1, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    },
}


class _NoExperts(torch.nn.Module):
    def forward(self, x):
        return x, None


@torch.no_grad()
def save_model(name, path):
    """Returns it in fp32, with the weights that were saved in bf16. gpt-oss's experts pass their input on."""
    torch.manual_seed(0)
    build = getattr(transformers, f"{name}ForCausalLM")
    model = build(build.config_class(**_COMMON | _SHAPES[name], attn_implementation="eager")).eval()
    for layer in model.model.layers if name == "GptOss" else ():
        layer.mlp = _NoExperts()
        layer.self_attn.sinks.normal_(5, 2)  # enough to take much of a row's weight
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())
    copy.deepcopy(model).bfloat16().save_pretrained(path)
    return model


def waves(lengths=LENGTHS):
    """Of prompts. The second finds a prefix of the first in the cache."""
    generator = torch.Generator().manual_seed(0)
    *first, tail = (torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in (*lengths, 9))
    return first, [first[-1][: lengths[-1] // 2] + tail]


@torch.no_grad()
def errors(model, replies):
    """Of log-probabilities. A reply is a prompt, its new tokens, and each one's likeliest (token, log-probability).

    transformers is given the engine's own tokens, so a near tie that rounding tips over does no harm.
    """
    found = []
    for prompt, tokens, likeliest in replies:
        logits = model(torch.tensor([[*prompt, *tokens[:-1]]], device=model.device)).logits[0, len(prompt) - 1 :]
        for expected, pairs in zip(logits.log_softmax(-1).cpu(), likeliest, strict=True):
            found += [logprob - float(expected[token]) for token, logprob in pairs]
    found = torch.tensor(found)
    return {"rms": float(found.square().mean().sqrt()), "worst": float(found.abs().max())}


def assert_within_noise(ours, theirs):
    """The noise is what rounding does to the engine on its own back end. It is about 0.03."""
    assert theirs["rms"] < 0.15
    assert ours["rms"] <= 1.5 * theirs["rms"] and ours["worst"] <= 2.5 * theirs["worst"]


@contextmanager
def side_by_side(script, runs, folder):
    """Starts `script` for each run's keywords. Gives a function that waits for some runs, and returns their results."""
    processes, deadline = {}, time.monotonic() + TIMEOUT

    def results(*names):
        found = {}
        for name in names:
            with suppress(subprocess.TimeoutExpired):
                processes[name].wait(deadline - time.monotonic())
            own = folder / name / "result.json"
            found[name] = json.loads(own.read_text()) if own.exists() else None
            print(name, found[name] or f"failed:\n{(folder / f'{name}.log').read_text()[-6000:]}")
        assert all(found.values())
        return found.values()

    with ExitStack() as stack:
        for name, keywords in runs.items():
            (folder / name).mkdir()
            command = [sys.executable, Path(__file__).with_name(script), folder / name, json.dumps(keywords)]
            with (folder / f"{name}.log").open("w") as log:
                processes[name] = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
            stack.callback(partial(_stop, processes[name]))
        yield results


def _stop(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # with the engine's own processes
    process.wait()


def main(run):
    """Of such a script."""
    folder = Path(sys.argv[1])
    (folder / "result.json").write_text(json.dumps(run(folder, **json.loads(sys.argv[2]))))
    os._exit(0)  # an engine's own shutdown takes seconds


def selected(request):
    """The cases of a module that pytest has selected."""
    return [item.callspec.params["case"] for item in request.session.items if item.module is request.module]
