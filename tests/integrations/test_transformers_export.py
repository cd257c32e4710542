"""`torch.export` of a whole model keeps its batch and sequence axes unbounded."""

import pytest
import torch
from tiny_models import CPU, build, error, padding, positions, tokens
from torch.export import Dim

ROWS = "..xxxxxxxxx", "xxxxxxxxxxx", "xxxxxxx...."


@pytest.mark.parametrize(
    ("kind", "names", "strict"),
    [
        ("llama", (), False),
        ("llama", ("attention_mask",), False),
        ("llama", ("position_ids",), False),
        ("llama", ("attention_mask", "position_ids"), False),
        ("llama", ("attention_mask",), True),
        ("llama", (), True),
        ("gemma2", (), False),
        ("gpt_oss", ("attention_mask",), False),
        ("bert", (), False),
        ("bert", ("attention_mask",), False),
        ("bert", ("position_ids",), False),
        ("t5", ("attention_mask", "decoder_input_ids"), False),
    ],
    ids=str,
)
@torch.no_grad()
def test_an_exported_model_takes_other_sizes(kind, names, strict):
    options = {} if kind == "bert" else {"use_cache": False}

    def inputs(batch, length):
        every = {"input_ids": tokens(3, 11), "decoder_input_ids": tokens(3, 11), "attention_mask": padding(*ROWS)}
        every["position_ids"] = positions((11,), (8, 3), (11,))
        return {name: every[name][:batch, :length].clone() for name in ("input_ids", *names)} | options

    changes = {"experts_implementation": "batched_mm"} if kind == "gpt_oss" else {}
    model, example = build(kind, CPU, **changes), inputs(2, 4)
    # BERT's table of positions bounds its sequences.
    axes = {0: Dim("batch"), 1: Dim("tokens", max=63 if kind == "bert" else None)}
    shapes = {name: axes if torch.is_tensor(x) else None for name, x in example.items()}
    program = torch.export.export(model, (), example, dynamic_shapes=shapes, strict=strict)
    assert any("rapt" in str(node.target) for node in program.graph.nodes)
    for sizes in ((3, 11), (1, 9)):
        assert error(program.module()(**inputs(*sizes)).logits, model(**inputs(*sizes)).logits) < 5e-5
