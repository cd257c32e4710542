"""On a GPU, SGLang's whole engine is as close to transformers on Rapt as on its Triton back end.

It needs SGLang with its kernels. Run this file without -n: its engines start together.
"""

import engine_runs
import pytest

pytestmark = pytest.mark.gpu
DRAFTS = {"algorithm": "STANDALONE", "num_steps": 3, "eagle_topk": 2, "num_draft_tokens": 6}
CASES = {
    "llama": ("Llama", {"page_size": 64, "enable_mixed_chunk": True}),
    "gemma2": ("Gemma2", {}),
    "deepseek": ("DeepseekV3", {"page_size": 64}),
    "drafts": ("Llama", {"page_size": 16} | {f"speculative_{name}": value for name, value in DRAFTS.items()}),
}
BACKENDS = "rapt", "triton"


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    runs = {
        f"{case}-{backend}": {"name": CASES[case][0], "backend": backend, "options": CASES[case][1]}
        for case in engine_runs.selected(request)
        for backend in BACKENDS
    }
    with engine_runs.side_by_side("sglang_runs.py", runs, tmp_path_factory.mktemp("sglang")) as results:
        yield results


@pytest.mark.parametrize("case", CASES)
def test_log_probabilities(case, results):
    ours, theirs = results(*(f"{case}-{backend}" for backend in BACKENDS))
    assert ours["cached"]
    engine_runs.assert_within_noise(ours, theirs)
    if case == "drafts":  # wrong attention in the draft model would only have its drafts rejected
        assert ours["tokens_a_step"] > max(1.5, 0.85 * theirs["tokens_a_step"])
