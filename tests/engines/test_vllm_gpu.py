"""On a GPU, with CUDA graphs, vLLM is as close to transformers on Rapt as on its default back end.

Run this file by itself and without -n: its engines start together, and the other files turn vLLM's GPU off.
"""

import engine_runs
import pytest

pytestmark = pytest.mark.gpu
FULL = {"mode": 0, "cudagraph_mode": "FULL"}
# The model, the compilation's settings, and the graphs that vLLM then takes.
CASES = {
    "llama": ("Llama", FULL, "FULL"),
    "gemma2": ("Gemma2", FULL, "FULL"),
    "gpt_oss": ("GptOss", FULL, "FULL"),
    "deepseek": ("DeepseekV3", FULL, "FULL_DECODE_ONLY"),
    "compiled": ("Llama", {}, "FULL_AND_PIECEWISE"),
}
BACKENDS = {"rapt": "CUSTOM", "default": None}


def compilation(case, backend):
    """vLLM 0.26's FlashAttention-3 errs by a nat in full graphs of mixed batches, which would make it no yardstick."""
    own = CASES[case][1]
    return own | {"cudagraph_mode": "FULL_DECODE_ONLY"} if own is FULL and backend is None else own


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    runs = {
        f"{case}-{label}": {"name": CASES[case][0], "backend": backend, "compilation": compilation(case, backend)}
        for case in engine_runs.selected(request)
        for label, backend in BACKENDS.items()
    }
    with engine_runs.side_by_side("vllm_runs.py", runs, tmp_path_factory.mktemp("vllm")) as results:
        yield results


@pytest.mark.parametrize("case", CASES)
def test_log_probabilities(case, results):
    ours, theirs = results(*(f"{case}-{label}" for label in BACKENDS))
    assert ours["backend"] == "CUSTOM" != theirs["backend"]
    assert ours["graphs"] == CASES[case][2] and ours["replays"] > engine_runs.NEW_TOKENS and ours["cached"]
    engine_runs.assert_within_noise(ours, theirs)
