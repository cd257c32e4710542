"""`rapt demo --model NAME`: a language model from transformers writes a few lines, with Rapt as its attention."""

import os
from typing import Any

import torch

from rapt.cli.output import CommandError, bad_input_as_error, say
from rapt.integrations.transformers import register

QUESTION = "In one sentence, what is the Moon?"
OPENING = "The Moon is"  # for a model that has no chat template
NEW_TOKENS = 40


def generate_text(name: str) -> None:
    on_gpu = torch.cuda.is_available()
    tokenizer, model = _load(name, torch.bfloat16 if on_gpu else torch.float32)
    model.to("cuda" if on_gpu else "cpu")
    say(f"Running {name} with Rapt's attention on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}.")
    if tokenizer.chat_template:
        say(f"\n> {QUESTION}")
        chat = [{"role": "user", "content": QUESTION}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    else:
        say(f"\n> {OPENING}")
        prompt = tokenizer(OPENING, return_tensors="pt")
    ids = prompt["input_ids"].to(model.device)
    with bad_input_as_error():
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False)
    say(tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True))


def _load(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    if (name.startswith((".", "/", "~")) or name.count("/") > 1) and not os.path.isdir(name):
        raise CommandError(f"--model is {name!r}, but there is no such folder")
    try:
        register()
    except ImportError as error:
        raise CommandError("--model needs transformers: pip install transformers") from error
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = AutoModelForCausalLM.from_pretrained(name, config=config, dtype=dtype, trust_remote_code=False)
    except Exception as error:  # the hub, the files and each model's own code all have errors of their own
        cause = str(error).strip().partition("\n")[0]
        raise CommandError(f"--model is {name!r}, which could not be loaded as a language model: {cause}") from error
    model.set_attn_implementation("rapt")
    if model.config._attn_implementation != "rapt":
        raise CommandError(f"--model is {name!r}, a {type(model).__name__}, whose attention cannot be replaced")
    return tokenizer, model
