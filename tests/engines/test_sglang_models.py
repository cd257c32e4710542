"""SGLang's ModelRunner with Rapt gives the logits of transformers."""

# ruff: noqa: E402

import pytest
import torch
from sglang_imports import import_or_skip

import_or_skip()

from sglang_engine import load, start
from sglang_graphs import decode_graphs
from sglang_models import VOCABULARY, checkpoint, reference
from sglang_steps import Requests

STEPS = [
    ("EXTEND", {2: 19, 5: 3}),
    ("MIXED", {1: 7, 2: 12, 5: 1}),
    ("DECODE", {1: 1, 2: 1, 5: 1}),
    ("GRAPH", {5: 1, 2: 1, 1: 1}),
    ("EXTEND", {3: 21}),
    ("GRAPH", {3: 1, 2: 1}),
]


# Llama 4 is not here: SGLang's model expects a rotation in place, which only its GPU kernel does.
@pytest.mark.parametrize(
    ("name", "page_size"),
    [("Llama", 1), ("Gemma2", 16), ("GptOss", 4), ("DeepseekV3", 1), ("DeepseekV3", 16), ("Granite", 1)],
)
@torch.no_grad()
def test_logits(name, page_size):
    # As for any model that SGLang lacks, which tells its layers their scale only as it calls them.
    code = {"model_impl": "transformers"} if name == "Granite" else {}
    runner = start(load(checkpoint(name), page_size=page_size, cuda_graph_bs_decode=[2, 4], **code))
    tokens = torch.randint(3, VOCABULARY, (6, 40))
    expected, requests = reference(name)(tokens).logits, Requests(runner)
    graphs = decode_graphs(runner)
    for mode, counts in STEPS:
        ids = torch.cat([tokens[row, requests.lengths[row] :][:count] for row, count in counts.items()])
        step = requests.step(mode.replace("GRAPH", "DECODE"), counts, ids)
        result = graphs.execute(step) if mode == "GRAPH" else runner.forward(step).logits_output
        wanted = torch.stack([expected[row, requests.lengths[row] - 1] for row in counts])
        torch.testing.assert_close(result.next_token_logits, wanted, atol=2e-3, rtol=0)
