"""The real-model example, on a small made-up capture so that nothing is downloaded."""

import errno
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch

import rapt

SCRIPT = str(Path(__file__).parents[2] / "examples" / "real_model.py")


@pytest.fixture
def capture(tmp_path):
    example, path = runpy.run_path(SCRIPT), tmp_path / "capture.pt"
    example["save"]({3: example["Layer"](*(torch.randn(530, heads, 16) for heads in (2, 1, 1)))}, path)
    return path


@pytest.fixture
def check(monkeypatch):
    def run(path, *options):
        monkeypatch.setattr(sys, "argv", [SCRIPT, "--load", str(path), "--device", "cpu", *options])
        runpy.run_path(SCRIPT, run_name="__main__")

    return run


def test_a_saved_capture_is_checked_dense_and_paged(capture, check, capsys):
    check(capture)
    assert capsys.readouterr().out.count("ok      torch.forward") == 4


def test_a_wrong_result_fails(capture, check, monkeypatch):
    monkeypatch.setattr(rapt, "explain", lambda *_, **__: rapt.Explanation("cpu", "broken", {}, 0))
    monkeypatch.setattr(rapt, "paged_attention", lambda q, *_, **__: torch.full_like(q, torch.nan))
    with pytest.raises(SystemExit, match="over the tolerance"):
        check(capture)


@pytest.mark.parametrize(("module", "name"), [(torch, "save"), (os, "fsync")])
def test_a_failed_save_keeps_the_old_capture(capture, check, monkeypatch, module, name):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = capture.read_bytes()
    monkeypatch.setattr(module, name, full)
    with pytest.raises(SystemExit, match=r"error: .*No space left"):
        check(capture, "--save", str(capture))
    assert capture.read_bytes() == before and list(capture.parent.iterdir()) == [capture]


def test_other_files_are_refused(capture, check):
    torch.save({**torch.load(capture), "format_version": 99}, capture)
    with pytest.raises(SystemExit, match="format version 99"):
        check(capture)
    capture.write_text("not tensors")
    with pytest.raises(SystemExit, match="is not a capture"):
        check(capture)
