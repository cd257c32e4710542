"""SGLang's ModelRunner with Rapt gives the logits of transformers."""

import pytest
import torch
from sglang_imports import import_or_skip

import_or_skip()

from sglang_engine import context, load, start  # noqa: E402
from sglang_models import VOCABULARY, checkpoint, reference  # noqa: E402
from sglang_steps import Graph, Requests  # noqa: E402

STEPS = [
    ("EXTEND", {2: 19, 5: 3}),
    ("MIXED", {1: 7, 2: 12, 5: 1}),
    ("DECODE", {1: 1, 2: 1, 5: 1}),
    ("GRAPH", {5: 1, 2: 1, 1: 1}),
    ("EXTEND", {3: 21}),
    ("GRAPH", {3: 1, 2: 1}),
]


@pytest.mark.parametrize(
    ("name", "page_size"), [("Llama", 1), ("Gemma2", 16), ("GptOss", 4), ("DeepseekV3", 1), ("DeepseekV3", 16)]
)
@torch.no_grad()
def test_logits(name, page_size):
    runner = start(load(checkpoint(name), page_size=page_size))
    tokens = torch.randint(3, VOCABULARY, (6, 40))
    expected, requests = reference(name)(tokens).logits, Requests(runner)

    def captured(step):
        with context(runner.attn_backend, step):
            return runner.model.forward(step.input_ids, step.positions, step)

    runner.attn_backend.init_cuda_graph_state(4, 4)
    graph = Graph(runner, runner.attn_backend, "DECODE", 4, captured)
    for mode, counts in STEPS:
        ids = torch.cat([tokens[row, requests.lengths[row] :][:count] for row, count in counts.items()])
        step = requests.step(mode.replace("GRAPH", "DECODE"), counts, ids)
        result = graph.replay(step) if mode == "GRAPH" else runner.forward(step).logits_output
        wanted = torch.stack([expected[row, requests.lengths[row] - 1] for row in counts])
        torch.testing.assert_close(result.next_token_logits[: len(counts)], wanted, atol=2e-4, rtol=2e-4)
