"""A sampler and a trainer that agree to the bit, as on-policy reinforcement learning wants.

    python examples/on_policy.py

A small Llama samples replies to left-padded prompts, a token at a time over its cache. The trainer then scores those
replies in one packed row, with gradients. `invariant=True` gives attention the same bits in both. Every other sum over
a row must be invariant too: matrix products, norms and the log-softmax, whose kernels PyTorch picks by the number of
rows. Here they always get the same number, which is simple and slow. A real job uses batch-invariant kernels for them,
and with tensor parallelism or experts, sums across ranks in a fixed order.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import rapt

ROWS, PROMPTS, REPLY = 64, (3, 40, 17), 12


def in_equal_parts(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    rows = x.flatten(0, -2)
    parts = pad(rows, (0, 0, 0, -len(rows) % ROWS)).split(ROWS)
    return torch.cat([function(part) for part in parts])[: len(rows)].unflatten(0, x.shape[:-1])


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    return in_equal_parts(lambda rows: rows.log_softmax(-1), logits.float()).gather(-1, tokens[..., None])[..., 0]


def largest_difference(invariant: bool, device: str) -> float:
    rapt.integrations.transformers.register(invariant=invariant)
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    config = LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1, eos_token_id=None
    )
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_config(config, attn_implementation="rapt", dtype=dtype).to(device)
    for module in model.modules():
        if invariant and isinstance(module, torch.nn.Linear | LlamaRMSNorm):
            module.forward = partial(in_equal_parts, module.forward)

    prompts = [torch.randint(1, config.vocab_size, (length,), device=device) for length in PROMPTS]
    padded = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
    options = {"do_sample": True, "max_new_tokens": REPLY, "output_logits": True, "return_dict_in_generate": True}
    sampled = model.generate(padded, attention_mask=padded != 0, pad_token_id=0, **options)
    replies = sampled.sequences[:, -REPLY:]
    of_sampler = log_probabilities(torch.stack(sampled.logits, 1), replies)

    episodes = [torch.cat(pair) for pair in zip(prompts, replies, strict=True)]
    positions = torch.cat([torch.arange(len(episode), device=device) for episode in episodes])
    logits = model(torch.cat(episodes)[None], position_ids=positions[None], use_cache=False).logits[0]
    before_replies = [own[-REPLY - 1 : -1] for own in logits.split([*map(len, episodes)])]
    of_trainer = log_probabilities(torch.stack(before_replies), replies)
    of_trainer.sum().backward()
    return (of_trainer - of_sampler).abs().max().item()


def main(device: str) -> int:
    for invariant in (False, True):
        difference = largest_difference(invariant, device)
        print(f"invariant={invariant}: the log-probabilities differ by at most {difference:g}")
    return int(difference != 0)


if __name__ == "__main__":
    sys.exit(main("cuda" if torch.cuda.is_available() else "cpu"))
