"""`rapt bench --compare`: what counts as a regression, and which files are accepted."""

import json
import lzma
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from test_bench import CEILINGS, CPU, SMALL, fake_bench

from rapt.bench.cases import Case, Measure
from rapt.bench.compare import changes, read_record
from rapt.bench.results import Entry, Result, Run, Status, describe_environment
from rapt.bench.suites import all_cases
from rapt.cli import bench as bench_command
from rapt.cli.app import run


def make_run(times, card="cpu", peer_us=100.0, shape=SMALL):
    """A time of None is a failure."""
    results = []
    for label, us in times.items():
        ours = Entry("rapt", False, Status.OK if us else Status.FAILED, time_us=us)
        results.append(
            Result(Case("dense", label, shape), Measure.DEVICE, [ours, Entry("p", True, time_us=peer_us)], 1, 1)
        )
    return Run("rapt bench", describe_environment(CPU) | {"card": card}, CEILINGS, results)


def regressions(tmp_path, then, now):
    (tmp_path / "then.json").write_text(then.to_text())
    return [change.key.case for change in changes(read_record(tmp_path / "then.json"), now) if change.is_regression]


def test_a_regression_is_a_failure_or_more_than_noise(tmp_path):
    then = make_run({"noise": 50, "slower": 50, "faster": 50, "broken": 50, "mended": None, "gone": 50})
    now = make_run({"noise": 52, "slower": 53, "faster": 9, "broken": None, "mended": 99, "new": 99})
    assert regressions(tmp_path, then, now) == ["dense/slower", "dense/broken"]


def test_another_card_is_compared_by_ratio_and_another_shape_not_at_all(tmp_path):
    then = make_run({"a": 50, "b": 50}, card="other")
    assert regressions(tmp_path, then, make_run({"a": 100, "b": 120}, peer_us=200)) == ["dense/b"]
    assert regressions(tmp_path, then, make_run({"a": 999}, shape=replace(SMALL, dim=32))) == []


def test_between_cards_a_peer_that_only_one_run_had_is_left_out(tmp_path):
    def with_peers(card, **times):
        base = make_run({"a": 50}, card)
        ours, peers = base.results[0].entries[0], [Entry(name, True, time_us=us) for name, us in times.items()]
        return replace(base, results=[replace(base.results[0], entries=[ours, *peers])])

    then = with_peers("other", fa3=100.0)
    assert regressions(tmp_path, then, with_peers("cpu", **{"fi-fa3": 100.0, "flash-attn-3": 40.0})) == []
    assert regressions(tmp_path, then, with_peers("cpu", **{"fi-fa3": 80.0, "flash-attn-3": 40.0})) == ["dense/a"]


def test_the_releases_results_compare_with_todays_cases(tmp_path):
    path = tmp_path / "0.1.0.json"
    path.write_bytes(lzma.decompress((Path(__file__).parent / "stored" / "bench_1.json.xz").read_bytes()))
    stored = read_record(path)
    ours = {key: figures for key, figures in stored.figures.items() if key.entry == "rapt"}
    results = [
        Result(all_cases()[key.case], Measure(key.measure), [Entry("rapt", False, time_us=2 * figures.cost)], 1, 1)
        for key, figures in ours.items()
    ]
    found = changes(stored, Run("rapt bench", describe_environment(CPU) | {"card": stored.card}, CEILINGS, results))
    assert len(ours) > 200 and [change.slowdown for change in found] == [2] * len(ours)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_command_compares_with_a_file_from_windows_that_it_overwrites(encoding, tmp_path, monkeypatch, capsys):
    path = tmp_path / "run.json"
    path.write_text(make_run({"slower": 5, "same": 10}).to_text(), encoding, newline="\r\n")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("rapt.bench.timing.synchronize", lambda: None)
    monkeypatch.setattr("gc.collect", lambda: 0)
    monkeypatch.setattr(bench_command, "Bench", fake_bench)
    monkeypatch.setattr(bench_command, "measure_ceilings", lambda: CEILINGS)
    monkeypatch.setattr(
        bench_command, "select_cases", lambda _: [Case("dense", n, SMALL) for n in ("slower", "same", "new")]
    )
    assert run(["bench", "--compare", str(path), "--json", str(path)]) == 0
    *_, row, summary = capsys.readouterr().out.splitlines()
    assert " ".join(row.split()) == "dense/slower device time 5.0 us 10.0 us 20.000 100% worse"
    assert summary == "1 worse, 0 better, 1 within 5%, 1 with no figure to compare"


GOOD = make_run({"1k-full": 50.0}).to_text()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read: No such file"),
        (b" \r\n", "is empty"),
        (b"\x89PNG\r\n\x1a\n", "is not text"),
        (GOOD[:300], "is not valid JSON"),
        ("[" * 100_000, "is not valid JSON"),
        ('{"benchmarks": []}', "is not a result file"),
        ("[1]", "is not a result file"),
        (GOOD.replace('"format_version": 1', '"format_version": 2'), "has format_version 2; this release reads 1"),
        (json.dumps(json.loads(GOOD) | {"results": [3]}), "results[0] is 3; it must be an object"),
        (GOOD.replace('"entries"', '"entrees"'), "results[0].entries is missing"),
        (GOOD.replace('"is_peer": false', '"is_peer": []'), "is_peer is a list; it must be true or false"),
        (GOOD.replace("50.0", '"50"'), 'results[0].entries[0].time_us is "50"'),
        (GOOD.replace("50.0", "NaN"), "time_us is NaN"),
        (GOOD.replace("dense/", "other/"), "has no result for any of the chosen cases"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_gets_one_line_before_anything_runs(content, cause, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(bench_command, "measure_ceilings", pytest.fail)
    path = tmp_path / "then.json"
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    assert run(["bench", "dense", "--compare", str(path)]) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and printed.err.count("\n") == 1 and cause in printed.err


def test_a_listing_is_not_compared(capsys):
    assert run(["bench", "--list", "--compare", "then.json"]) == 2
    assert "--list runs nothing" in capsys.readouterr().err
