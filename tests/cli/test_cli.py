"""The `rapt` command as a user meets it."""

import os
import runpy
import sys
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rapt
from rapt.bench.cases import format_lengths
from rapt.bench.contenders import Contender
from rapt.cli.app import run
from rapt.cli.lengths import parse_lengths
from rapt.cli.output import CommandError, write_file


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(
    ("text", "lengths"),
    [
        ("777", [777]),
        ("128k", [131072]),
        ("128K + 3 x 1k", [131072, 1024, 1024, 1024]),
        (" [1, 2,3]  0 ", [1, 2, 3, 0]),
        ("2*1.5k 1m 128_000", [1536, 1536, 1 << 20, 128_000]),
        ("100,200,300", [100, 200, 300]),
        ("\ufeff128 k;\t'5'\r\n(6, 7.0)\u00a01e3", [131072, 5, 6, 7, 1000]),
    ],
)
def test_lengths_as_people_type_them(text, lengths):
    assert parse_lengths("--kv-lens", text) == lengths


MALFORMED = ["", "k", "-5", "1.5", "3x", "0x5", "1kx3", "9999m", "99999999x1", "1e999", "nan", "9" * 5000]
WITH_THOUSANDS = ["128,000", "16,384", "1,048,576", "1,500 2,500", "128 000", "128.000", '"2,500"', "1\u202f500"]


@pytest.mark.parametrize("text", MALFORMED + WITH_THOUSANDS, ids=lambda text: text[:12])
def test_bad_lengths_name_the_option(text):
    with pytest.raises(ValueError, match="--kv-lens has"):
        parse_lengths("--kv-lens", text)


@pytest.mark.parametrize("text", ["4,5,,6", "4, 5, , 6", "4;5;;6", "4\t5\t\t6", '4,5,"",6', "[4,5,,6]", "4 5 ''"])
def test_an_empty_cell_is_named(text):
    with pytest.raises(ValueError, match="--kv-lens has an empty cell after entry 2, '5'"):
        parse_lengths("--kv-lens", text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "text",
    [
        "128k 77, 77\n",
        "\r\n131072\r\n 77 \r\n77\r\n\r\n",
        "keys;;\n131072;;\n77;;\n\n# the last\n77;;\n;;\n",
        "131072,77,77,,\n",
        "# one step\r131072  # the long one\r2x77\r",
        '"Länge"\r\n"131072";\r\n77;\r\n77;\r\n',
        "[\n  131072, 77,\n  77\n]\n",
        "seq_len_v2\n131072\n77\n77\n",
        "1.310720000000000000e+05\n7.7e+01\n7.7e+01\n",
    ],
    ids=["typed", "column", "padded-column", "padded-row", "comments", "spreadsheet", "json", "numbered-name", "numpy"],
)
def test_lengths_as_people_save_them(text, encoding, tmp_path):
    (path := tmp_path / "my lengths.txt").write_bytes(text.encode(encoding))
    assert parse_lengths("--kv-lens", f"@{path}") == [131072, 77, 77]


def test_a_comma_in_a_json_list_is_no_thousands_separator(tmp_path):
    (path := tmp_path / "lengths.json").write_text("[16,384]")
    assert parse_lengths("--kv-lens", f"@{path}") == [16, 384]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no lengths"),
        (b"\x89PNG\r\n\x1a\n", "not text"),
        ("5\n6\n".encode("utf-16"), "not text in UTF-8; save it"),
        (b"5\n\n6\n", "line 2 of lengths.csv is an empty cell"),
        (b"keys\r\n\r\n5\r\n6\r\n", "line 2 of lengths.csv is an empty cell"),
        (b"5;\n6;\n;\n7;\n", "line 3 of lengths.csv is an empty cell"),
        (b'5\n6\n""\n', "line 3 of lengths.csv has an empty cell"),
        (b"5,6,,7\n", "line 1 of lengths.csv has an empty cell after entry 2, '6'"),
        (b",5,6\n", "empty cell at its start"),
        (b"[5,\n,\n6]\n", "empty cell after entry 1, '5'"),
        (b"5\n6\nseven\n", "line 3"),
        (b"5\n#N/A\n6\n", "line 2"),
        (b"NaN\n5\n6\n", "line 1"),
        (b"l28\n5\n6\n", "line 1"),
        (b"[5, -1]", "'-1'"),
        (b"request,keys\n0,128\n1,256\n", "one length on each line"),
        (b'"1,500"\n"2,500"\n', "between its thousands"),
        (b"keys\n12,345\n", "one length on each line"),
        (b"[[1, 200],\n [3, 400]]", "several lists"),
    ],
)
def test_a_bad_file_gets_one_line_with_the_cause(content, cause, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lengths.csv").write_bytes(content)
    assert run(["plan", "--kv-lens", "@lengths.csv"]) == 2
    message = capsys.readouterr().err
    assert message.count("\n") == 1 and cause in message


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
        ("bench --json /dev/null", "a device or a pipe"),
        ("explain --window 1,2", "takes one length"),
        ("explain --window -1", "--window has"),
        ("explain sparse", "sparse"),
        ("explain --heads 0", "--heads"),
        ("explain --heads 6 --kv-heads 4", "6 heads"),
        ("explain --dtype int8", "--dtype"),
        ("explain --target sm1", "sm90"),
        ("explain --kv-lens 1k,2k", "use varlen"),
        ("explain --kv-lens 1000m --heads 65536 --bias", "too large"),
        ("explain --fp8-cache", "for paged calls"),
        ("explain --invariant --dropout 0.1", "invariant"),
        ("explain --target sm80 --pipeline hopper", "hopper.forward"),
        ("explain --target sm89 --dim 576 --dtype fp32", " | portable.forward: "),
        ("demo --model ./no/such/folder", "no such folder"),
        ("explain varlen --kv-lens 3x1k --q-lens 2x5", "must agree"),
        ("explain paged --kv-lens 10 --q-lens 11", "11 new tokens but 10 keys"),
        ("plan", "--kv-lens"),
        ("plan --kv-lens 1k --plot plan.doc", "picture format"),
        (f"plan --kv-lens 1k --plot {'n' * 300}.png", "too long"),
        ("plan --kv-lens @no/such/file", "cannot be read"),
        ("plan --kv-lens 4k,1k --shared 2k", "request 1 has 1023 keys"),
        ("plan --kv-lens 4m --q-lens 4m --heads 256", "at most"),
    ],
)
def test_bad_input_gets_one_line_with_the_cause(arguments, cause, capsys):
    assert run(arguments.split()) == 2
    message = capsys.readouterr().err
    assert message.startswith("rapt: ") and message.count("\n") == 1
    assert cause in message


def test_a_window_is_typed_like_any_length(capsys):
    assert run(["explain", "--window", "4k"]) == 0
    assert "window 4096 to the left" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["bench --json", "tune --kv-lens 1k --output"])
@pytest.mark.parametrize("locked", ["kept.json", "."])
def test_a_read_only_output_is_refused_before_the_work(command, locked, tmp_path, monkeypatch, capsys):
    (path := tmp_path / "kept.json").touch()
    monkeypatch.setattr(os, "access", lambda *asked: asked != (tmp_path / locked, os.W_OK))  # modes do not bind root
    assert run([*command.split(), str(path)]) == 2
    assert f"{tmp_path / locked} is read-only" in capsys.readouterr().err


def test_a_file_is_replaced_whole_and_keeps_its_links_and_mode(tmp_path, monkeypatch):
    (path := tmp_path / "file").touch(0o600)
    (link := tmp_path / "link").symlink_to(path)
    write_file(link, "first")
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    for error, raised in ((OSError, CommandError), (KeyboardInterrupt, KeyboardInterrupt)):
        monkeypatch.setattr(os, "fsync", Mock(side_effect=error))
        with pytest.raises(raised):
            write_file(link, "second")
        assert path.read_text() == "first" and set(tmp_path.iterdir()) == {path, link}


def test_bench_lists_cases_without_a_gpu(capsys):
    assert run(["bench", "--list", "paged/decode-*"]) == 0
    listing = capsys.readouterr().out
    assert "paged/decode-skewed" in listing and "keys 128k 127x1k" in listing
    assert "dense/" not in listing


def test_demo_passes_on_the_cpu(capsys):
    assert run(["demo"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("torch.") == 3 and printed.count("#") == 16  # a quarter of 8 x 8 blocks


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


def test_plan_needs_neither_a_gpu_nor_triton_and_draws_the_loads(tmp_path, monkeypatch, capsys):
    flags = "--kv-lens", "32k 2k 3x1k", "--q-lens", "1 100 3x1", "--heads", "8", "--kv-heads", "2", "--target", "sm90"
    monkeypatch.setattr(sys, "argv", ["rapt", "plan", *flags, "--plot", str(tmp_path / "loads.png")])
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("rapt", run_name="__main__")
    printed = capsys.readouterr().out
    assert "on sm90" in printed and "on 131 of 132 workers" in printed
    assert (tmp_path / "loads.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_that_fails_halfway_leaves_the_old_one(tmp_path, monkeypatch, capsys):
    def print_half(figure, file, **_):
        with open(file, "wb") if isinstance(file, str | os.PathLike) else nullcontext(file) as opened:
            opened.write(b"half")
        raise RuntimeError("out of ink")

    (path := tmp_path / "loads.png").write_bytes(b"old")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", print_half)
    assert run(["plan", "--kv-lens", "1k", "--plot", str(path)]) == 2
    assert "out of ink" in capsys.readouterr().err
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("flags", "said"), [([], "128 requests read their first 32,768 keys"), (["--invariant"], "No prefix is read")]
)
def test_plan_shows_a_shared_prefix(flags, said, capsys):
    assert run(["plan", "--kv-lens", "128x33k", "--shared", "32k", "--kv-heads", "8", "--target", "sm90", *flags]) == 0
    assert said in capsys.readouterr().out


def test_plan_of_a_batch_without_work(capsys):
    assert run(["plan", "--kv-lens", "2x1k", "--q-lens", "0"]) == 0
    assert "0 items" in capsys.readouterr().out
