"""The performance page's generator, on made-up runs of the real cases."""

import errno
import json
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
from tools.performance_page import overview
from tools.performance_page.__main__ import main
from tools.performance_page.page import APPENDIX, DOCS, PAGE, render
from tools.performance_page.plots import PLOTS
from tools.performance_page.runs import read_run, read_runs

ENVIRONMENT = {"date": "2030-01-02T03:04:05+00:00", "card": "A card", "versions": {"cudnn": 91900, "hip": None}}
SECONDS = {"prefill": [[0.3, 0.2], [9.0, 0.1], [0.2, 0.4]], "decode": [[1.0, 2.0]], "mixed": [[1.0, 1.0]]}
PAIR = {"layers": 8, "baseline": "FLASH_ATTN", "error": 0.02, "start_up": [30.0, 34.0], "seconds": SECONDS}
PAIRS = [{"model": model, "cache": cache, **PAIR} for model in ("narrow", "wide") for cache in ("auto", "fp8")]
VLLM = {"date": ENVIRONMENT["date"], "vllm": "0.26.0", "compile": False, "results": PAIRS}


@pytest.fixture(scope="module")
def whole_run():
    """Rapt takes 100 us or MiB everywhere, a variant of it 125, and every peer 150."""
    results = []
    for case in all_cases().values():
        for measure in case.measures:
            entries = []
            for name, is_peer, _ in runner._candidates(case, runner.Bench()):
                size = 150 if is_peer else 125 if name.endswith(("invariant", "lookahead", "16 bits")) else 100
                cost = {"peak_bytes": size << 20} if measure is Measure.MEMORY else {"time_us": float(size)}
                entries.append(Entry(name, is_peer, pipeline=None if is_peer else "a.pipeline", error=0.01, **cost))
            results.append(Result(case, measure, entries, 40 * 10**9, 10**6))
    return Run("rapt bench --json run.json", ENVIRONMENT, Ceilings(3000, 800, 4), results, True)


def saved(run, docs, name="run", **environment):
    path = docs / "performance" / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(replace(run, environment=run.environment | environment).to_text())
    return path


def pages_of(docs):
    pages = render(read_runs(docs / "performance"))
    return pages[PAGE], pages[APPENDIX]


def only(run, *prefixes, without=()):
    """The cases that begin so, less some peers."""
    results = [result for result in run.results if result.case.name.startswith(prefixes)]
    kept = [replace(r, entries=[e for e in r.entries if not e.name.startswith(without)]) for r in results]
    return replace(run, results=kept)


def changed(run, case, entry, **changes):
    def edit(result):
        return replace(result, entries=[replace(e, **changes) if e.name == entry else e for e in result.entries])

    return replace(run, results=[edit(result) if result.case.name == case else result for result in run.results])


def section(page, heading):
    return page.partition(f"# {heading}\n")[2].partition("\n#")[0]


def test_the_committed_pages_are_those_of_the_committed_results():
    for name, text in render(read_runs(DOCS / "performance")).items():
        assert (DOCS / name).read_text(encoding="utf-8") == text, "run `make performance-page`"
        for link, anchor in re.findall(r"\]\(([^#)]*)#?(.*?)\)", text):
            target = ((DOCS / name).parent / link if link else DOCS / name).read_text(encoding="utf-8")
            headings = [re.sub(r"[^\w -]", "", line).strip() for line in target.splitlines() if line.startswith("#")]
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], link


def test_a_result_file_reads_back_as_it_was_and_has_a_line_a_result(whole_run, tmp_path):
    path = saved(whole_run, tmp_path)
    assert read_run(path).to_text() == path.read_text()
    assert [result.case.shape for result in read_run(path).results] == [r.case.shape for r in whole_run.results]
    assert len(path.read_text().splitlines()) < len(whole_run.results) + 20


def test_a_whole_run_gives_every_case_and_plot(whole_run, tmp_path):
    saved(whole_run, tmp_path).with_name("vllm.json").write_text(json.dumps(VLLM))
    main([str(tmp_path)])
    page, appendix = ((tmp_path / name).read_text(encoding="utf-8") for name in (PAGE, APPENDIX))
    assert [
        c.name for c in all_cases().values() if f"`{c.name}`" not in appendix and f"`{c.label}`" not in appendix
    ] == []
    assert not re.search(r"No run has|lacked|predate|†|\| Run \||^## `|^@", page + appendix, re.MULTILINE)
    assert all(f"| {title} | 1.50 | `" in page for rows in overview.WORK.values() for title in rows)
    for name in PLOTS:
        assert f"{name}.svg)" in page + appendix and "<svg" in (tmp_path / "performance" / f"{name}.svg").read_text()
    assert "behind in 0." in page
    assert "| narrow, 8 layers | bf16 | 1.50 | 0.50 | 1.00 | +4 |" in section(page, "vLLM")
    for heading, expected in {
        "Runs": "- cuDNN 9.19.0\n",
        "Inside vLLM": "| wide, 8 layers | fp8 | prefill | 200.0 | FLASH_ATTN | 300.0 | 1.50 |",
        "Dense forward": "| lengths 4x4k, 16 heads, causal | 100.0 | 400 TFLOP/s | 50% | cudnn | 150.0 | 1.50 |",
        "Whole-K prefetch": "| `hopper.whole_k` | 100.0 | 125.0 | 1.25 | 100.0 | 1.00 |",
        "Eager calls and training steps": "| `step-gpt2` | GPT-2 small, 8 sequences of 1024 tokens, its default ",
        "Memory": "| `16k` | lengths 16k | 100 | 6.4 | cudnn | 150 | 1.50 |",
        "Paged attention": "The geometric mean of the ratios is 1.50.",
        "The cost of invariance": "`paged`, time, at a mean cost of 1.25:",
    }.items():
        assert expected in section(appendix, heading)


def test_eight_bits_have_their_errors_beside_their_times(whole_run, tmp_path):
    run = only(whole_run, "eight-bit/")
    case = next(result.case.name for result in run.results if result.case.shape.eight_bit == "qkv")
    run = changed(only(run, case), case, "rapt", error=0.041)
    run = changed(run, case, "rapt in 16 bits", error=0.003, time_us=200.0)
    peer = run.results[0].best_peer.name
    saved(changed(run, case, peer, error=0.054, time_us=110.0), tmp_path)
    page, appendix = pages_of(tmp_path)
    assert '| `quantize="qkv"` | 2.00 | 4.1% | 1.10 | `flash-attn-3` | 5.4% |' in section(page, "Eight bits")
    assert f"| {peer} | 110.0 | 1.10 | 4.10% | 5.40% | 200.0 | 0.30% | 2.00 |" in section(appendix, "Eight bits")
    assert "behind in 0." in page  # the 16-bit call is not set against the peers


def test_a_full_page_with_losses_in_fifteen_suites_is_short(whole_run, tmp_path):
    run = whole_run
    for suite in [*dict.fromkeys(result.case.suite for result in run.results if result.best_peer)][-15:]:
        case = next(result.case.name for result in run.results if result.case.suite == suite)
        run = changed(run, case, "rapt", time_us=1000.0)
    saved(run, tmp_path).with_name("vllm.json").write_text(json.dumps(VLLM))
    page, appendix = pages_of(tmp_path)
    assert "Not measured" not in page + appendix and len(page.split()) <= 1100


def test_losses_and_contenders_that_do_not_count_are_said(whole_run, tmp_path):
    run = changed(whole_run, "dense/1k-full", "cudnn", time_us=96.0)
    run = changed(run, "dense/1k-causal", "fi-fa3", time_us=90.0)
    run = changed(run, "dense/4k-full", "cudnn", time_us=98.0)
    run = changed(run, "dense/16k-full", "fi-fa3", status=Status.WRONG, time_us=50.0, error=0.039)
    run = changed(run, "dim64/4k-full", "cudnn", status=Status.FAILED, time_us=None, reason="/some/path")
    run = changed(run, "latent/128x8k-16heads", "rapt", status=Status.REFUSED, time_us=None)
    saved(changed(run, "sustained/4k-causal", "rapt", time_us=120.0), tmp_path)
    page, appendix = pages_of(tmp_path)
    assert "| Dense forward | 1.26 (0.90\N{EN DASH}1.50) | `cudnn`, `fi-fa3` |" in page
    slower, losses = section(page, "Where Rapt is slower"), section(appendix, "Every loss")
    assert re.findall(r"^\| `.*", slower, re.MULTILINE) == ["| `dense/1k-causal` | 0.90 | `fi-fa3` | 2 |"]
    assert re.findall(r"^\| `dense/(.*?)`.* (\S+) \|$", losses, re.MULTILINE) == [
        ("1k-causal", "0.90"),
        ("1k-full", "0.96"),
    ]
    assert "no correct result for 1 more" in slower and "Rapt refused `latent/128x8k-16heads`" in losses
    assert "`fi-fa3` takes 50.0 µs on `dense/16k-full`, but its error of 3.9%" in section(appendix, "Dense forward")
    assert "`cudnn` did not run on `dim64/4k-full`" in appendix and "/some/path" not in appendix
    assert "| rapt | 100.0 | 120.0 | 1.20 | 333 TFLOP/s | 1.25 |" in section(appendix, "Sustained load")


@pytest.mark.parametrize(
    ("peer", "status", "expected"),
    [
        ("fi-fa3", Status.OK, "| fi-fa3 | 50.0 | 0.50 | old |"),  # the newer run lacks this one
        ("cudnn", Status.OK, "| cudnn | 150.0 | 1.50 | new |"),
        ("fi-fa3", Status.WRONG, "| wrong |  |  | cudnn | 150.0 |  | new |"),
    ],
)
def test_the_newest_run_wins_unless_it_lacks_a_faster_peer(whole_run, peer, status, expected, tmp_path):
    old, new = only(whole_run, "dense/", "paged/"), only(whole_run, "dense/1k", without=("fi-",))
    saved(changed(old, "dense/1k-full", peer, time_us=50.0), tmp_path, "old", date="2020-01-01T00:00:00+00:00")
    saved(changed(new, "dense/1k-full", "rapt", status=status), tmp_path, "new")
    page, appendix = pages_of(tmp_path)
    rows = dict(re.findall(r"^\| `(.*?)`(.*)", section(appendix, "Dense forward"), re.MULTILINE))
    assert rows["1k-full"].endswith(expected)
    assert rows["1k-causal"].endswith("| new |") and rows["4k-full"].endswith("| old |")
    assert "Some of these figures predate today's kernels" in page and "| new, old |" in page


def test_a_later_run_of_every_case_replaces_the_others(whole_run, tmp_path):
    run = only(whole_run, "dense/")
    saved(only(run, "", without=("fi-",)), tmp_path, "new")
    alone = pages_of(tmp_path)
    saved(changed(run, "dense/1k-full", "fi-fa3", time_us=50.0), tmp_path, "old", date="2020-01-01T00:00:00+00:00")
    assert pages_of(tmp_path) == alone and "predate" not in alone[0]


@pytest.mark.parametrize(("rapt_us", "expected"), [(10.0, "| Packed forward | 1.50 |"), (150.0, "| 1.22† (1.00")])
def test_a_case_without_its_strongest_peers_is_marked_and_raises_no_mean(whole_run, rapt_us, expected, tmp_path):
    weak = only(whole_run, "varlen/10-prompts-full", without=("flash-", "vllm-"))
    weak = changed(weak, "varlen/10-prompts-full", "rapt", time_us=rapt_us)
    saved(replace(weak, results=weak.results + only(whole_run, "varlen/10-prompts-causal").results), tmp_path)
    page, appendix = pages_of(tmp_path)
    assert expected in page and "may overstate" in page and f"| {150 / rapt_us:.2f}† |" in appendix


@pytest.mark.parametrize("share_right", [0, 0.5])
def test_any_entry_may_lack_a_figure(whole_run, share_right, tmp_path):
    generator = random.Random(0)

    def spoilt(entry):
        status = Status.OK if generator.random() < share_right else generator.choice(list(Status)[1:])
        return replace(entry, status=status, time_us=entry.time_us if status in (Status.OK, Status.WRONG) else None)

    results = [replace(result, entries=list(map(spoilt, result.entries))) for result in whole_run.results]
    saved(replace(whole_run, results=results), tmp_path)
    main([str(tmp_path)])
    text = "".join((tmp_path / name).read_text(encoding="utf-8") for name in (PAGE, APPENDIX))
    assert "None" not in text and "Rapt failed on" in text
    assert {path.name for path in tmp_path.rglob("*.svg")} == set(re.findall(r"(\w+\.svg)\)", text))


def test_the_peers_that_a_run_lacked_are_said(whole_run, tmp_path):
    run = only(whole_run, "deterministic", "latent/4x2k-16heads", without=("flash-attn-3",))
    saved(changed(run, "latent/4x2k-16heads", "flashmla", status=Status.MISSING), tmp_path)
    assert "lacked these peers: `flash-attn-3`, `flash-attn-3-deterministic`, `flashmla`\n" in pages_of(tmp_path)[1]


def test_the_releases_names_for_flashinfers_kernels_are_read_as_its_own(whole_run, tmp_path):
    path = saved(only(whole_run, "dense/1k-full"), tmp_path)
    path.write_text(path.read_text().replace('"fi-fa3"', '"fa3"'))
    names = {entry.name for entry in read_run(path).results[0].entries}
    assert "fi-fa3" in names and "fa3" not in names


def test_absent_and_unknown_suites_are_said(whole_run, tmp_path):
    first = whole_run.results[0]
    results = [first, replace(first, case=replace(first.case, suite="novel"))]
    saved(replace(whole_run, results=results, is_complete=False), tmp_path)
    page, appendix = pages_of(tmp_path)
    assert {section(page, name).strip() for name in ("vLLM", "Masks", "Eight bits")} == {"Not measured yet."}
    assert "Not measured yet." in section(appendix, "Paged attention") and "backward.svg" not in appendix
    assert "| `1k-full` | 100.0 |" in section(appendix, "`novel`") and "stopped early" in section(appendix, "Runs")
    assert all(name in section(appendix, "What has no figures") for name in ("`dense/4k-full`", "`paged`"))


@pytest.mark.parametrize(
    ("target", "fault", "raised"),
    [
        ("matplotlib.figure.Figure.draw", KeyboardInterrupt, KeyboardInterrupt),
        ("os.fsync", OSError(errno.ENOSPC, "No space left on device"), SystemExit),
    ],
)
def test_the_old_pages_and_plots_outlast_a_failure(whole_run, target, fault, raised, tmp_path, monkeypatch):
    results = saved(only(whole_run, "dense/1k-full"), tmp_path)
    old = [tmp_path / name for name in (PAGE, APPENDIX, *(f"performance/{plot}.svg" for plot in PLOTS))]
    for path in old:
        path.write_text("old")
    monkeypatch.setattr(target, Mock(side_effect=fault))
    with pytest.raises(raised):
        main([str(tmp_path)])
    assert {path: path.read_text() for path in tmp_path.rglob("*.*") if path != results} == dict.fromkeys(old, "old")


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("other", "{", "[", "other.json is not valid JSON"),
        ("other", '"ceilings"', '"other"', "other.json is damaged"),
        ("other", '"heads"', '"horns"', "other.json is damaged"),
        ("other", "A card", "B card", "different cards: A card, B card"),
        ("vllm", "", "", "vllm.json is not a result file of `examples/vllm_speed.py --json`"),
    ],
)
def test_a_bad_file_writes_nothing(whole_run, name, old, new, cause, tmp_path, capsys):
    good, bad = saved(only(whole_run, "dim64/"), tmp_path), saved(only(whole_run, "dim256/"), tmp_path, name)
    bad.write_text(bad.read_text().replace(old, new))
    with pytest.raises(SystemExit):
        main([str(tmp_path)])
    assert cause in capsys.readouterr().err and set(tmp_path.rglob("*.*")) == {good, bad}


def test_a_folder_without_results_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([str(tmp_path)])
    assert "has no result file" in capsys.readouterr().err
