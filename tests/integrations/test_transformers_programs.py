"""A real model, `rapt demo --model`, and examples/model_speed.py."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from tiny_models import record

import rapt
from rapt.cli import demo_model
from rapt.cli.app import run

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = "--layers 1 --heads 4 --vocabulary 64 --length 12 --steps 2 --rounds 1".split()


@pytest.fixture(scope="module")
def smol():
    """The model's folder."""
    hub = pytest.importorskip("huggingface_hub")
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
    try:
        return hub.snapshot_download(SMOL, allow_patterns=files)
    except OSError as error:
        pytest.skip(f"{SMOL} cannot be fetched: {type(error).__name__}")


def test_eight_bits_on_a_real_model_s_activations(smol, monkeypatch):
    monkeypatch.syspath_prepend(examples := Path(__file__).parents[2] / "examples")
    example = runpy.run_path(str(examples / "eight_bit.py"))
    monkeypatch.setattr(sys.modules["real_model"], "MODEL", smol)
    for layer in example["capture"](example["default_text"](), 200).values():
        plain, qk, qkv, fp8 = example["errors"](layer, "cpu")
        assert plain < qk < 0.02 and qk < qkv < 0.035 and fp8 < 0.12


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_real_model_gives_the_same_greedy_tokens(smol, device, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    rapt.integrations.transformers.register()
    calls = record(monkeypatch)
    tokenizer = AutoTokenizer.from_pretrained(smol, padding_side="left")
    prompts = tokenizer(["The capital of France is", "One, two, three, four,"], padding=True, return_tensors="pt")
    assert not prompts.attention_mask.all()
    model = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32, attn_implementation="rapt").to(device)
    ours = model.generate(**prompts.to(device), max_new_tokens=5, do_sample=False)
    model.set_attn_implementation("eager")
    assert torch.equal(ours, model.generate(**prompts, max_new_tokens=5, do_sample=False))
    assert len(calls) == 5 * model.config.num_hidden_layers
    assert "Paris" in tokenizer.decode(ours[0])


def test_the_demo_writes_with_rapt(smol, monkeypatch, capsys):
    calls = record(monkeypatch)
    monkeypatch.setattr(demo_model, "NEW_TOKENS", 3)
    assert run(["demo", "--model", smol]) == 0
    assert "Moon" in capsys.readouterr().out.splitlines()[-1]
    assert len(calls) == 3 * 30


def assert_one_line(name, cause, capsys):
    assert run(["demo", "--model", name]) == 2
    message = capsys.readouterr().err
    assert message.startswith("rapt: --model") and message.count("\n") == 1 and cause in message


def test_the_demo_names_what_is_missing(tmp_path, monkeypatch, capsys):
    assert_one_line(str(tmp_path), "could not be loaded", capsys)
    assert_one_line(str(tmp_path / "nothing"), "no such folder", capsys)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_one_line(SMOL, "pip install transformers", capsys)


@pytest.fixture
def model_speed():
    pytest.importorskip("transformers")
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "model_speed.py"))["main"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_speed_example_times_both(model_speed, device, monkeypatch, capsys):
    calls = record(monkeypatch)
    assert model_speed([*TINY, "--device", device]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-6:]]
    assert [row[:2] for row in rows] == [[a, b] for a in ("full", "padded") for b in ("prefill", "decode", "training")]
    assert all(float(figure) > 0 for row in rows for figure in row[-3:])
    # For each batch: the check, then two rounds of a prefill, two steps and training. None of them is SDPA's.
    assert len(calls) == 2 * (2 + 2 * 4)


def test_the_speed_example_times_nothing_that_is_wrong(model_speed, monkeypatch, capsys):
    attention = rapt.attention
    monkeypatch.setattr(rapt, "attention", lambda *tensors, window, **options: attention(*tensors, **options))
    assert model_speed([*TINY, "--device", "cpu"]) == 1
    assert "nothing is timed" in capsys.readouterr().out
