"""The benchmark's own logic, on the CPU, with tiny cases and a clock that reads what the test tells it to."""

import json
import sys
from dataclasses import replace

import pytest
import torch

from rapt.bench.accuracy import SampledReference
from rapt.bench.cases import Case, Measure, Task, dense, paged, varlen
from rapt.bench.ceilings import measure_ceilings
from rapt.bench.contenders import Contender, rapt_forward
from rapt.bench.inputs import make_inputs
from rapt.bench.peers import PEERS
from rapt.bench.results import FORMAT_VERSION, Ceilings, Entry, Result, Run, Status, describe_environment
from rapt.bench.runner import Bench, run_case
from rapt.bench.suites import all_cases, chat_requests, select_cases
from rapt.bench.timing import Clock, time_calls
from rapt.cli import bench as bench_command
from rapt.dispatch.impl import Selection
from rapt.problem.spec import Addressing

CPU = torch.device("cpu")
CEILINGS = Ceilings(read_gb_per_s=1000, matmul_tflop_per_s=100, empty_graph_us=1)
SMALL = dense(2, 40, 4, 2, 16, causal=True)
SMALL_MIXED = paged([(20, 50), (1, 33), (1, 5)], 4, 2, 16)


class FakeClock(Clock):
    """Runs nothing. A call takes its `us` attribute, or 10."""

    def __init__(self):
        self.bursts = []

    def sample(self, call, count):
        self.bursts.append(call)
        return [getattr(call, "us", 10.0)] * count


def fake_bench(**settings):
    clocks = {f"{name}_clock": FakeClock() for name in ("device", "sustained", "host", "eager", "wall")}
    return Bench(CPU, **clocks, **settings)


def taking(us, call=lambda: None):
    def timed():
        return call()

    timed.us = us
    return timed


def peer(us, factor=1.0):
    def build(inputs):
        run = rapt_forward(inputs).run
        return Contender(taking(us, lambda: run() * factor), replan=taking(100 * us))

    return build


def entries(result):
    return {entry.name: entry for entry in result.entries}


def shrunk(shape):
    """The same kind of call, small enough for the CPU."""
    q_lens, kv_lens = tuple(min(n, 24) for n in shape.q_lens[:3]), tuple(min(n, 40) for n in shape.kv_lens[:3])
    shape, window_left = (
        replace(shape, shared_keys=min(shape.shared_keys, 16)),
        None if shape.window_left is None else 7,
    )
    return replace(shape, q_lens=q_lens, kv_lens=kv_lens, window_left=window_left, softcap=shape.softcap and 1.0)


@pytest.mark.parametrize("suite", sorted({case.suite for case in all_cases().values() if case.task is Task.FORWARD}))
def test_rapt_is_right_on_a_small_copy_of_every_case(suite, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    for case in select_cases([suite]):
        assert set(case.peers) <= set(PEERS)
        if case.task is Task.FORWARD:
            bench = fake_bench(peers=(), pipelines=["auto"])
            results = run_case(replace(case, shape=shrunk(case.shape)), bench)
            assert [result.measure for result in results] == list(case.measures)
            assert {(entry.status, entry.reason) for r in results for entry in r.entries} == {(Status.OK, None)}


def test_a_case_has_pipelines_of_its_own_unless_the_run_names_some():
    case = replace(all_cases()["portable/4k-full"], shape=SMALL, peers=())
    for pipelines, expected in (((), "rapt portable"), (["auto"], "rapt")):
        assert list(entries(run_case(case, fake_bench(pipelines=pipelines))[0])) == [expected]


def test_work_counts_only_visible_pairs_and_keys():
    assert dense(2, 4, 3, dim=8).flops() == 4 * 8 * 3 * 2 * 16
    assert dense(2, 4, 3, dim=8, causal=True).flops() == 4 * 8 * 3 * 2 * 10
    assert dense(1, 4, 1, dim=8, causal=True, window_left=1).flops() == 4 * 8 * 7
    assert paged([(2, 5)], 1, 1, 8).flops() == 4 * 8 * 9
    queries_and_output = 2 * 4 * 8 * 2
    assert paged([(1, 100)], 4, 2, 8, fp8_cache=True).bytes_moved() == queries_and_output + 100 * 2 * 16
    assert paged([(1, 100)], 4, 1, 8, v_in_k=True).bytes_moved() == queries_and_output + 100 * 8 * 2


def test_pages_are_a_shuffled_permutation():
    table = make_inputs(paged([(1, 320)] * 3, 1, 1, 8), CPU).page_table.flatten().tolist()
    assert sorted(table) == list(range(60)) != table


def test_chat_lengths_are_seeded_and_long_tailed():
    requests = chat_requests(120, 8)
    lengths = sorted(kv_len for _, kv_len in requests)
    assert requests == chat_requests(120, 8)
    assert lengths[-1] > 8 * lengths[len(lengths) // 2]
    assert all(1 <= q_len <= kv_len for q_len, kv_len in requests)


def test_cases_are_selected_by_suite_label_or_wildcard():
    assert {case.suite for case in select_cases(["dense"])} == {"dense"}
    assert [case.name for case in select_cases(["mixed", "paged/mix*"])] == ["paged/mixed"]
    assert select_cases() == list(all_cases().values())
    with pytest.raises(ValueError, match="no case matches 'dnse'"):
        select_cases(["dense", "dnse"])


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("sdpa", SMALL),
        ("sdpa", dense(1, 30, 2, dim=16, has_bias=True)),
        ("sdpa", paged([(1, 20)] * 3, 4, 2, 16)),
        ("sdpa-flash", SMALL),
        ("sdpa-loop", SMALL_MIXED),
        ("flex", replace(SMALL, window_left=5, softcap=1.0)),
    ],
)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_pytorch_peers_agree_with_the_reference(name, shape, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    inputs = make_inputs(shape, CPU)
    contender = PEERS[name](inputs)
    assert SampledReference(inputs).check(contender.unpack(contender.run())).fault is None


@pytest.mark.parametrize("damage", [0.0, float("nan")])
def test_one_bad_row_is_caught(damage):
    inputs = make_inputs(varlen([30, 200], 2, dim=16, causal=True), CPU)
    out = rapt_forward(inputs).run()
    out[-1] = damage
    assert "over the tolerance" in SampledReference(inputs).check(out).fault


def test_contenders_alternate_and_hopeless_rivals_stop_early():
    calls, clock = {"ours": taking(50), "fast": taking(10), "slow": taking(40)}, FakeClock()
    assert clock.compare(calls, rivals=("fast", "slow")) == {"ours": 50, "fast": 10, "slow": 40}
    assert [call.us for call in clock.bursts[len(calls) :]] == [50, 10, 40, 10, 50, 50, 10]


def test_only_right_peers_count_and_the_others_give_their_reason(monkeypatch):
    for name, build in {"slow": peer(40), "fast": peer(20), "off": peer(1, 1.1), "broken": lambda _: 1 / 0}.items():
        monkeypatch.setitem(PEERS, name, build)
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    case = Case(
        "tiny", "mixed", SMALL_MIXED, ("slow", "fast", "off", "broken", "fi-fa3"), (Measure.DEVICE, Measure.PLANNING)
    )
    running, planning = run_case(case, fake_bench(pipelines=("auto", "hopper")))
    found = entries(running)
    assert (running.best_peer.name, running.ratio(found["rapt"])) == ("fast", 2.0)
    assert planning.ratio(entries(planning)["rapt"]) == 200.0
    assert (found["off"].status, found["off"].time_us) == (Status.WRONG, 1)
    assert (found["broken"].status, found["broken"].reason) == (Status.FAILED, "ZeroDivisionError: division by zero")
    assert found["fi-fa3"].status is Status.MISSING and "not installed" in found["fi-fa3"].reason
    assert found["rapt hopper"].status is Status.REFUSED and "hopper.forward" in found["rapt hopper"].reason


def test_a_contender_that_writes_nothing_is_wrong_even_in_memory_that_held_the_answer(monkeypatch):
    def idle(inputs):
        reused = rapt_forward(inputs).run()
        return Contender(lambda: reused)

    monkeypatch.setitem(PEERS, "idle", idle)
    (result,) = run_case(Case("tiny", "dense", SMALL, ("idle",)), fake_bench())
    assert (entries(result)["rapt"].status, entries(result)["idle"].status) == (Status.OK, Status.WRONG)


def test_a_case_too_large_for_the_card_is_said(monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("rapt.bench.runner.make_inputs", exhaust)
    (result,) = run_case(Case("tiny", "huge", SMALL), fake_bench())
    assert "does not fit" in result.entries[0].reason


def test_the_rate_is_that_of_the_tighter_bound():
    result = Result(Case("tiny", "any", SMALL), Measure.DEVICE, [Entry("rapt", False)], 50_000_000, 100_000)
    assert result.rate(1.0, CEILINGS) == (50, "TFLOP/s", 0.5)
    assert replace(result, bytes_moved=900_000).rate(1.0, CEILINGS) == (900, "GB/s", 0.9)


def test_ceilings_follow_from_the_times():
    assert measure_ceilings(CPU, FakeClock(), read_bytes=40_000, matmul_side=100) == Ceilings(4.0, 0.2, 10.0)


def test_report_and_json(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(PEERS, "fast", peer(20))
    monkeypatch.setitem(PEERS, "slow", peer(80))
    monkeypatch.setitem(PEERS, "nan", peer(1, float("nan")))
    monkeypatch.setenv("COLUMNS", "30")
    cases = [
        Case("tiny", "a-rather-long-case-label", SMALL, ("fast", "nan")),
        Case("tiny", "mixed", SMALL_MIXED, ("slow",), with_invariant=True),
    ]
    run, path = Run("rapt bench tiny", describe_environment(CPU), CEILINGS), tmp_path / "run.json"
    assert bench_command.run_and_report(run, cases, fake_bench(), path)
    printed = capsys.readouterr().out
    for expected in ("a-rather-long-case-label", "nan 1.0 (wrong)", "rapt: geometric mean 4.000", "1.00x time"):
        assert expected in printed
    saved = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert (saved["format_version"], saved["command"], saved["complete"]) == (FORMAT_VERSION, "rapt bench tiny", True)
    assert [result["entries"][0]["ratio"] for result in saved["results"]] == [2.0, 8.0]
    assert list(tmp_path.iterdir()) == [path]


def test_an_interrupted_run_keeps_its_results(monkeypatch, capsys, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setitem(PEERS, "interrupt", interrupt)
    cases = [Case("tiny", "first", SMALL), Case("tiny", "second", SMALL, ("interrupt",))]
    run, path = Run("rapt bench", describe_environment(CPU), CEILINGS), tmp_path / "run.json"
    with pytest.raises(KeyboardInterrupt):
        bench_command.run_and_report(run, cases, fake_bench(), path)
    saved = json.loads(path.read_text())
    assert ([result["case"] for result in saved["results"]], saved["complete"]) == (["tiny/first"], False)
    assert "first" in capsys.readouterr().out


def test_a_wrong_result_of_rapt_fails_the_run(monkeypatch):
    monkeypatch.setattr("rapt.bench.runner.rapt_forward", lambda inputs, **_: peer(1, 2.0)(inputs))
    run = Run("rapt bench", describe_environment(CPU), CEILINGS)
    assert not bench_command.run_and_report(run, [Case("tiny", "any", SMALL)], fake_bench(), None)


def test_tile_assignments_are_checked(kernel_device):
    shape = replace(paged([(300, 400), (1, 90), (128, 128)], 2, 2, 16), addressing=Addressing.VARLEN)
    case = Case("tiny", "tiles", shape, task=Task.TILE_ASSIGNMENT)
    (result,) = run_case(case, replace(fake_bench(), device=kernel_device))
    assert [(entry.name, entry.reason) for entry in result.entries] == [("rapt parallel", None), ("rapt greedy", None)]


def test_whole_k_is_timed_with_and_without_lookahead(kernel_backend, monkeypatch):
    launch, configs = Selection.launch, []
    monkeypatch.setattr(Selection, "launch", lambda own, *rest: configs.append(own.config) or launch(own, *rest))
    pipeline, case = f"{kernel_backend.name}.whole_k", all_cases()["whole-k/512-8heads"]
    if kernel_backend.interpreted:
        case = replace(case, shape=dense(1, 20, 1, dim=64, dtype=torch.float16))
    (result,) = run_case(case, replace(fake_bench(pipelines=[pipeline]), device=kernel_backend.device))
    expected = [(f"rapt {pipeline}", Status.OK), (f"rapt {pipeline} without lookahead", Status.OK)]
    assert [(entry.name, entry.status) for entry in result.entries] == expected
    assert configs[0].tiling[:2] == configs[-1].tiling[:2] and configs[0] != configs[-1]


@pytest.mark.gpu
def test_graph_timing_tells_more_work_from_less():
    data = torch.ones(64 << 20, device="cuda")
    times = time_calls({"all": data.sum, "little": data[:1024].sum})
    assert times["all"] > times["little"] > 0
