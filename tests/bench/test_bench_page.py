"""The performance page's generator, on made-up runs of the real cases."""

import errno
import random
import re
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from rapt.bench import runner
from rapt.bench.cases import Measure
from rapt.bench.results import Ceilings, Entry, Result, Run, Status
from rapt.bench.suites import all_cases

sys.path.append(str(Path(__file__).parents[2]))
from tools.performance_page.__main__ import main
from tools.performance_page.page import PAGE, RESULTS, render
from tools.performance_page.plots import PLOTS
from tools.performance_page.runs import read_run

ENVIRONMENT = {"date": "2030-01-02T03:04:05+00:00", "card": "A card", "versions": {"cudnn": 91900, "hip": None}}
LINK = Path("performance/run.json")


@pytest.fixture(scope="module")
def whole_run():
    """Rapt takes 100 us or MiB everywhere, a variant of it 125, and every peer 150."""
    results = []
    for case in all_cases().values():
        for measure in case.measures:
            entries = []
            for name, is_peer, _ in runner._candidates(case, runner.Bench()):
                size = 150 if is_peer else 125 if name.endswith(("invariant", "lookahead")) else 100
                cost = {"peak_bytes": size << 20} if measure is Measure.MEMORY else {"time_us": float(size)}
                entries.append(Entry(name, is_peer, pipeline=None if is_peer else "a.pipeline", **cost))
            results.append(Result(case, measure, entries, 40 * 10**9, 10**6))
    return Run("rapt bench --json run.json", ENVIRONMENT, Ceilings(3000, 800, 4), results, True)


def saved(run, folder):
    (folder / "run.json").write_text(run.to_text())
    return folder / "run.json"


def page_of(run, folder):
    return render(read_run(saved(run, folder)), LINK)


def changed(run, case, entry, **changes):
    def edit(result):
        return replace(result, entries=[replace(e, **changes) if e.name == entry else e for e in result.entries])

    return replace(run, results=[edit(result) if result.case.name == case else result for result in run.results])


def section(page, heading):
    return page.partition(f"# {heading}\n")[2].partition("\n#")[0]


def test_the_committed_page_is_that_of_the_committed_results():
    if not RESULTS.exists():
        pytest.skip("no results are committed")
    page = render(read_run(RESULTS), RESULTS.relative_to(PAGE.parent))
    assert PAGE.read_text(encoding="utf-8") == page, "run `make performance-page`"
    assert all((PAGE.parent / link).exists() for link in re.findall(r"\]\((performance/.*?)\)", page))


def test_a_result_file_reads_back_as_it_was_and_has_a_line_a_result(whole_run, tmp_path):
    path = saved(whole_run, tmp_path)
    assert read_run(path).to_text() == path.read_text()
    assert [result.case.shape for result in read_run(path).results] == [r.case.shape for r in whole_run.results]
    assert len(path.read_text().splitlines()) < len(whole_run.results) + 20


def test_a_whole_run_gives_every_case_and_plot(whole_run, tmp_path):
    main([str(saved(whole_run, tmp_path)), str(tmp_path / "page.md")])
    page = (tmp_path / "page.md").read_text(encoding="utf-8")
    assert [c.name for c in all_cases().values() if f"`{c.name}`" not in page and f"`{c.label}`" not in page] == []
    assert not re.search(r"This run has no|The run lacks|^## `|^@|\$", page, re.MULTILINE)
    assert all(f"({name}.svg)" in page and "<svg" in (tmp_path / f"{name}.svg").read_text() for name in PLOTS)
    for heading, expected in {
        "Performance": "| Versions | cuDNN 9.19.0 |",
        "Dense forward": "| lengths 4x4k, 16 heads, causal | 100.0 | 400 TFLOP/s | 50% | cudnn | 150.0 | 1.50 |",
        "Whole-K prefetch": "| `hopper.whole_k` | 100.0 | 125.0 | 1.25 | 100.0 | 1.00 |",
        "Host time": "| `step-gpt2` | GPT-2 small, 8 sequences of 1024 tokens, its default dropout of 0.1, ",
        "What has no figures": "a whole model's inference",
        "Memory": "| `16k` | lengths 16k | 100 | 6.4 | cudnn | 150 | 1.50 |",
        "Paged attention": "is 1.50. That of the invariant column is 1.25.",
        "Where Rapt is slower": "behind in 0.",
    }.items():
        assert expected in section(page, heading)


def test_losses_and_contenders_that_do_not_count_are_said(whole_run, tmp_path):
    run = changed(whole_run, "dense/1k-full", "cudnn", time_us=96.0)
    run = changed(run, "dense/4k-full", "cudnn", time_us=98.0)
    run = changed(run, "dense/16k-full", "fi-fa3", status=Status.WRONG, time_us=50.0, error=0.039)
    run = changed(run, "dim64/4k-full", "cudnn", status=Status.FAILED, time_us=None, reason="/some/path")
    run = changed(run, "latent/128x8k-16heads", "rapt", status=Status.REFUSED, time_us=None)
    run = changed(run, "sustained/4k-causal", "rapt", time_us=120.0)
    page = page_of(run, tmp_path)
    slower = section(page, "Where Rapt is slower")
    assert re.findall(r"^\| `(.*?)`.* (\S+) \|$", slower, re.MULTILINE) == [("dense/1k-full", "0.96")]
    assert "Rapt refused `latent/128x8k-16heads`" in slower
    assert "`fi-fa3` takes 50.0 µs on `dense/16k-full`, but its error of 3.9%" in section(page, "Dense forward")
    assert "`cudnn` did not run on `dim64/4k-full`" in page and "/some/path" not in page
    assert "| rapt | 100.0 | 120.0 | 1.20 | 333 TFLOP/s | 1.25 |" in section(page, "Sustained load")


@pytest.mark.parametrize("share_right", [0, 0.5])
def test_any_entry_may_lack_a_figure(whole_run, share_right, tmp_path):
    generator = random.Random(0)

    def spoilt(entry):
        status = Status.OK if generator.random() < share_right else generator.choice(list(Status)[1:])
        return replace(entry, status=status, time_us=entry.time_us if status in (Status.OK, Status.WRONG) else None)

    run = replace(whole_run, results=[replace(r, entries=list(map(spoilt, r.entries))) for r in whole_run.results])
    main([str(saved(run, tmp_path)), str(tmp_path / "page.md")])
    page = (tmp_path / "page.md").read_text(encoding="utf-8")
    assert "None" not in page and "Rapt failed on" in page
    assert {path.name for path in tmp_path.glob("*.svg")} == set(re.findall(r"\((\w+\.svg)\)", page))


def test_the_peers_that_a_run_lacked_are_said(whole_run, tmp_path):
    def without_flash(result):
        kept = [entry for entry in result.entries if not entry.name.startswith("flash-attn-3")]
        return replace(result, entries=[replace(e, status=Status.MISSING) if e.name == "flashmla" else e for e in kept])

    assert "lacked" not in page_of(whole_run, tmp_path)
    page = page_of(replace(whole_run, results=list(map(without_flash, whole_run.results))), tmp_path)
    assert "lacked these peers: `flash-attn-3`, `flash-attn-3-deterministic`, `flashmla`.**" in page


def test_the_releases_results_open_with_flashinfers_kernels_named_as_its_own():
    names = {entry.name for result in read_run(RESULTS).results for entry in result.entries}
    assert "fi-fa3" in names and "fa3" not in names


def test_a_run_with_eager_times_says_which_it_lacks(whole_run, tmp_path):
    results = [result for result in whole_run.results if result.case.name != "host/step-vit"]
    page = page_of(replace(whole_run, results=results), tmp_path)
    assert "`host/step-vit`" in section(page, "What has no figures")
    assert section(page, "Host time").count("`training-1x128`") == 2


def test_absent_and_unknown_suites_are_said(whole_run, tmp_path):
    first = whole_run.results[0]
    results = [first, replace(first, case=replace(first.case, suite="novel"))]
    page = page_of(replace(whole_run, results=results, is_complete=False), tmp_path)
    assert "This run has no figures for `paged`." in page and "backward.svg" not in page
    assert "| `1k-full` | 100.0 |" in section(page, "`novel`")
    lacking = section(page, "What has no figures")
    assert all(text in lacking for text in ("stopped early", "`dense/4k-full`", "`paged`"))


@pytest.mark.parametrize(
    ("target", "fault", "raised"),
    [
        ("matplotlib.figure.Figure.draw", KeyboardInterrupt, KeyboardInterrupt),
        ("os.fsync", OSError(errno.ENOSPC, "No space left on device"), SystemExit),
    ],
)
def test_the_old_page_and_plots_outlast_a_failure(whole_run, target, fault, raised, tmp_path, monkeypatch):
    results = saved(replace(whole_run, results=whole_run.results[:1]), tmp_path)
    old = [tmp_path / name for name in ("page.md", *(f"{plot}.svg" for plot in PLOTS))]
    for path in old:
        path.write_text("old")
    monkeypatch.setattr(target, Mock(side_effect=fault))
    with pytest.raises(raised):
        main([str(results), str(old[0])])
    assert {path: path.read_text() for path in tmp_path.iterdir() if path != results} == dict.fromkeys(old, "old")


def test_the_page_does_not_replace_the_results(whole_run, tmp_path, capsys):
    path = saved(replace(whole_run, results=whole_run.results[:1]), tmp_path)
    with pytest.raises(SystemExit):
        main([str(path), str(path)])
    assert "would be lost" in capsys.readouterr().err and len(read_run(path).results) == 1


@pytest.mark.parametrize(("old", "new"), [("{", "["), ('"ceilings"', '"other"'), ('"heads"', '"horns"')])
def test_a_damaged_file_writes_nothing(whole_run, old, new, tmp_path, capsys):
    path = saved(replace(whole_run, results=whole_run.results[:1]), tmp_path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(SystemExit):
        main([str(path), str(tmp_path / "page.md")])
    assert f"{path} is " in capsys.readouterr().err and list(tmp_path.iterdir()) == [path]
