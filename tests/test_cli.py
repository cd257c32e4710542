"""The `rapt` command as a user meets it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rapt
from rapt.bench.contenders import Contender
from rapt.cli.app import run
from rapt.cli.lengths import format_lengths, parse_lengths


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    # `rapt plan` sets this variable, and only one that was set here is restored afterwards.
    monkeypatch.setenv("TRITON_INTERPRET", "0")


def in_new_process(*arguments, cwd=None):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path(rapt.__file__).parents[1])}
    command = [sys.executable, "-m", "rapt", *arguments]
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("text", "lengths"),
    [
        ("777", [777]),
        ("128k", [131072]),
        ("128K + 3 x 1k", [131072, 1024, 1024, 1024]),
        (" [1, 2,3]  0 ", [1, 2, 3, 0]),
        ("2*1.5k 1m 128_000", [1536, 1536, 1 << 20, 128_000]),
    ],
)
def test_lengths_as_people_type_them(text, lengths):
    assert parse_lengths("--kv-lens", text) == lengths


@pytest.mark.parametrize("text", ["", "k", "-5", "1.5", "3x", "0x5", "1kx3", "9999m", "99999999x1", "128,000"])
def test_bad_lengths_name_the_option(text):
    with pytest.raises(ValueError, match="--kv-lens has"):
        parse_lengths("--kv-lens", text)


@given(st.lists(st.sampled_from([0, 1, 77, 1024, 131072]), min_size=1, max_size=4))
def test_printed_lengths_can_be_typed_back(lengths):
    assert parse_lengths("--kv-lens", format_lengths(lengths)) == lengths


def test_version(capsys):
    assert run(["--version"]) == 0
    assert capsys.readouterr().out == f"rapt {rapt.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nonsense", "nonsense"),
        ("bench", "needs a GPU"),
        ("bench dnse", "no case matches 'dnse'"),
        ("bench --pipeline hoper", "hopper.forward"),
        ("bench --json no/such/folder/run.json", "does not exist"),
        ("explain sparse", "sparse"),
        ("explain --heads 0", "--heads"),
        ("explain --heads 6 --kv-heads 4", "6 heads"),
        ("explain --dtype int8", "--dtype"),
        ("explain --target sm1", "sm90"),
        ("explain --kv-lens 1k,2k", "use varlen"),
        ("explain --fp8-cache", "for paged calls"),
        ("explain --invariant", "invariant"),
        ("explain --target sm80 --pipeline hopper", "hopper.forward"),
        ("explain varlen --kv-lens 3x1k --q-lens 2x5", "must agree"),
        ("explain paged --kv-lens 10 --q-lens 11", "11 new tokens but 10 keys"),
        ("plan", "--kv-lens"),
        ("plan --kv-lens 1k --plot plan.doc", "picture format"),
    ],
)
def test_bad_input_gets_one_line_with_the_cause(arguments, cause, capsys):
    assert run(arguments.split()) == 2
    message = capsys.readouterr().err
    assert message.startswith("rapt: ") and message.count("\n") == 1
    assert cause in message


def test_bench_lists_cases_without_a_gpu(capsys):
    assert run(["bench", "--list", "paged/decode-*"]) == 0
    listing = capsys.readouterr().out
    assert "paged/decode-skewed" in listing and "keys 128k 127x1k" in listing
    assert "dense/" not in listing


def test_demo_passes_on_the_cpu(capsys):
    assert run(["demo"]) == 0
    assert capsys.readouterr().out.count("torch.") == 2


def test_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr("rapt.bench.runner.rapt_forward", lambda inputs, **_: Contender(inputs.q.clone))
    assert run(["demo"]) == 1
    assert "over the tolerance" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "pipeline"),
    [
        ("--causal", "hopper.forward"),
        ("varlen --kv-lens 8k,3000,17 --target gfx942", "portable.forward"),
        ("paged --kv-lens 1m --batch 64 --kv-heads 8 --fp8-cache --target sm80", "portable.forward"),
        ("dense --bias --target cpu", "torch.forward"),
    ],
)
def test_explain_prints_the_library_s_explanation(arguments, pipeline, monkeypatch, capsys):
    explanations, explain = [], rapt.explain

    def record(*args, **options):
        explanations.append(explain(*args, **options))
        return explanations[-1]

    monkeypatch.setattr(rapt, "explain", record)
    assert run(["explain", *arguments.split()]) == 0
    assert explanations[0].pipeline == pipeline
    assert str(explanations[0]) in capsys.readouterr().out


def test_plot_without_matplotlib_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    assert run(["plan", "--kv-lens", "1k", "--plot"]) == 2
    assert "rapt-attention[plot]" in capsys.readouterr().err


def test_plan_runs_the_planner_without_a_gpu_and_draws_it(tmp_path):
    flags = "--kv-lens", "32k 2k 3x1k", "--q-lens", "1 100 3x1", "--heads", "8", "--kv-heads", "2", "--target", "sm90"
    done = in_new_process("plan", *flags, "--plot", "loads.png", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "on sm90" in done.stdout and "times the mean cost" in done.stdout
    assert (tmp_path / "loads.png").read_bytes().startswith(b"\x89PNG")
