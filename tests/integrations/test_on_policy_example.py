"""examples/on_policy.py."""

import runpy
from pathlib import Path

import pytest

import rapt


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_sampler_and_the_trainer_agree_only_when_invariant(device, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "on_policy.py"))
    try:
        assert example["main"](device) == 0
    finally:
        rapt.integrations.transformers.register()
    by_default, when_invariant = (line.endswith(" 0") for line in capsys.readouterr().out.splitlines())
    # Prompts this short fit one block of keys, so on a GPU they can agree by default too.
    assert when_invariant and (device == "cuda" or not by_default)
