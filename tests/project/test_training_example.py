"""examples/train_transformer.py."""

import runpy
from pathlib import Path

import pytest

import rapt

pytestmark = pytest.mark.training

TINY = "--device cpu --steps 30 --layers 1 --heads 1 --length 32 --batch 4 --learning-rate 3e-3".split()


@pytest.fixture
def main():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_transformer.py"))["main"]


def test_the_curves_stay_together(main, capsys):
    assert main(TINY) == 0
    assert "28-30" in capsys.readouterr().out


def test_a_wrong_gradient_parts_them(main, capsys, monkeypatch):
    attend = rapt.packed_attention

    def with_gradient_reversed(qkv, **options):
        return attend(2 * qkv.detach() - qkv, **options)

    monkeypatch.setattr(rapt, "packed_attention", with_gradient_reversed)
    assert main(TINY) == 1
    assert "part by more than" in capsys.readouterr().out


@pytest.mark.gpu
def test_200_steps_on_a_gpu(main):
    assert main([]) == 0
