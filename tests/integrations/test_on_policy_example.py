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
    assert [line.endswith(" 0") for line in capsys.readouterr().out.splitlines()] == [False, True]
