"""`rapt bench --json` over a file that exists: neither the old results nor the new ones are lost."""

import errno
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from test_bench import CEILINGS, SMALL, fake_bench

from rapt.bench.runner import run_case
from rapt.cli import bench as bench_command
from rapt.cli.app import run

PUBLISHED = Path(__file__).parents[2] / "docs" / "performance" / "h100.json"
CASES = ["dense/1k-full", "dense/1k-causal", "dense/4k-full"]
COMMAND = ["bench", *CASES, "--no-peers", "--json", "run.json", "--compare", "run.json"]


@pytest.fixture
def before_case(tmp_path, monkeypatch):
    """What happens as each case starts, by its name. The folder has the published results as run.json."""
    events = {}

    def run_small(case, settings):
        events.get(case.name, lambda: None)()
        return run_case(replace(case, shape=SMALL), settings)

    monkeypatch.chdir(tmp_path)
    shutil.copyfile(PUBLISHED, "run.json")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("rapt.bench.timing.synchronize", lambda: None)
    monkeypatch.setattr("gc.collect", lambda: 0)
    monkeypatch.setattr(bench_command, "Bench", fake_bench)
    monkeypatch.setattr(bench_command, "measure_ceilings", lambda: CEILINGS)
    monkeypatch.setattr(bench_command, "run_case", run_small)
    return events


def raising(error):
    def fail(*_):
        raise error

    return fail


def cases_in(name):
    return [result["case"] for result in json.loads(Path(name).read_text())["results"]]


def is_untouched():
    return Path("run.json").read_bytes() == PUBLISHED.read_bytes()


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (torch.AcceleratorError("a fault"), 2)])
@pytest.mark.parametrize("done", [0, 2])
def test_a_run_that_stops_leaves_the_old_file_and_keeps_its_own_results(before_case, error, status, done, capsys):
    before_case[CASES[done]] = raising(error)
    assert run(COMMAND) == status and is_untouched()
    assert sorted(os.listdir()) == ["run.json", "run.partial.json"][: 1 + bool(done)]
    if done:
        assert cases_in("run.partial.json") == CASES[:done]
        assert "The results so far are in run.partial.json" in capsys.readouterr().out


def test_both_are_on_disk_throughout_so_that_a_kill_loses_nothing(before_case):
    seen = []
    before_case[CASES[2]] = lambda: seen.append((is_untouched(), cases_in("run.partial.json")))
    assert run(COMMAND) == 0 and seen == [(True, CASES[:2])]
    assert os.listdir() == ["run.json"] and cases_in("run.json") == CASES
    assert json.loads(Path("run.json").read_text())["complete"]


def test_a_full_disk_loses_neither(before_case, monkeypatch, capsys):
    full = raising(OSError(errno.ENOSPC, "No space left on device"))
    before_case[CASES[1]] = lambda: monkeypatch.setattr(os, "fsync", full)
    assert run(COMMAND) == 2 and "No space left" in capsys.readouterr().err
    assert is_untouched() and cases_in("run.partial.json") == CASES[:1] and len(os.listdir()) == 2


def test_later_runs_leave_an_earlier_one_s_partial_results(before_case):
    for done in (2, 1):
        before_case[CASES[done]] = raising(KeyboardInterrupt())
        assert run(COMMAND) == 130
    before_case.clear()
    assert run(COMMAND) == 0
    found = {name: len(cases_in(name)) for name in os.listdir()}
    assert found == {"run.json": 3, "run.partial.json": 2, "run.partial-2.json": 1}
