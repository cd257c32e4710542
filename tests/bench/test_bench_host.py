"""The host suite's changing calls, models and clock, on the CPU at tiny sizes."""

import sys
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import rapt
from rapt.bench import timing
from rapt.bench.cases import Measure, dense
from rapt.bench.host.changing import GrowingDecode, NewPlans
from rapt.bench.host.diffusion import DiffusionStep
from rapt.bench.host.models import TrainingStep
from rapt.bench.peers import pytorch_paths
from rapt.bench.results import Ceilings, Run, Status, describe_environment
from rapt.bench.runner import Bench, run_case
from rapt.bench.suites import all_cases, select_cases
from rapt.bench.timing import EagerClock, Series
from rapt.bench.workload import Draw
from rapt.cli.bench import run_and_report

CPU = torch.device("cpu")
HEADS = {"heads": 4, "kv_heads": 2, "dim": 16}
DECODE, PLANS = GrowingDecode(8, 40, **HEADS), NewPlans(3, 8, 40, **HEADS)
LAYERS = (("num_hidden_layers", 2), ("num_attention_heads", 2), ("hidden_size", 32))
GPT2 = TrainingStep("gpt2", 2, (*LAYERS, ("n_positions", 24), ("vocab_size", 64)))
VIT = TrainingStep("vit", 2, (*LAYERS, ("intermediate_size", 64), ("image_size", 48)))


class BriefClock(EagerClock):
    rounds, fewest_samples, most_samples, out_of_the_running = 2, 3, 3, float("inf")


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)


def run(workload, **settings):
    (result,) = run_case(workload.case("host", "tiny"), Bench(CPU, eager_clock=BriefClock(), **settings))
    assert result.measure is Measure.EAGER
    return {entry.name: entry for entry in result.entries}


def spy(monkeypatch, owner, name, note=lambda *arguments, **options: (arguments, options)):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(note(*a, **k)) or function(*a, **k))
    return calls


@pytest.fixture
def machine(monkeypatch):
    """Time passes only when a test spends it, or in waiting for what was queued."""
    state = SimpleNamespace(now=0.0, queued=0.0, log=[])

    def spend(host_us, device_us=0, name=None):
        state.now, state.queued = state.now + host_us, state.queued + device_us
        state.log.append(name)

    def wait():
        spend(state.queued, -state.queued, "wait")

    state.spend = spend
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: state.now / 1e6))
    monkeypatch.setattr(timing, "synchronize", wait)
    return state


def test_a_burst_waits_at_its_ends_only_and_leaves_out_what_prepares_it(machine):
    def calls():
        while True:
            machine.spend(1000, 1000, "draw")
            yield lambda: machine.spend(10, 5, "call")

    @contextmanager
    def setting():
        machine.spend(1000, name="enter")
        yield

    assert EagerClock().sample(Series(calls(), setting), 2) == [pytest.approx(15)]
    assert machine.log == ["draw", "draw", "enter", "wait", "call", "call", "wait"]
    with pytest.raises(RuntimeError, match="no new calls"):
        EagerClock().sample(Series(iter([int])), 2)


def test_contenders_take_turns_over_thousands_of_calls_and_a_hopeless_peer_costs_little(machine):
    def series(name, us, compiles=()):
        return Series(lambda i=i: machine.spend(5e6 if i in compiles else us, name=name) for i in count())

    calls = {"ours": series("ours", 900, (1, 700)), "a": series("a", 20), "b": series("b", 60), "c": series("c", 1e5)}
    assert EagerClock().compare(calls, "abc") == pytest.approx({"ours": 900, "a": 20, "b": 60, "c": 1e5})
    assert machine.log.count("ours") == machine.log.count("a") == machine.log.count("b") > 3000
    assert machine.log.count("c") == 3 + EagerClock.fewest_samples
    assert sum(pair == ("wait", "ours") for pair in pairwise(machine.log)) == 3 + EagerClock.rounds


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_decode_gives_each_contender_the_same_lengths_once_each(heads_first, monkeypatch):
    ours = spy(monkeypatch, rapt, "attention", lambda q, k, v, **_: (k, v))

    def note(q, k, *_, **__):
        return torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.math_sdp_enabled(), k.shape[2]

    theirs = spy(monkeypatch, pytorch_paths, "scaled_dot_product_attention", note)
    found = run(replace(DECODE, heads_first=heads_first))
    assert all(found[name].counted_us for name in ("rapt", "sdpa-flash"))
    assert found["cudnn"].status is Status.FAILED  # no other back end stands in
    assert "sdpa-efficient" not in found and "sdpa-efficient" in replace(DECODE, kv_heads=4).peers()
    lengths = [k.shape[1] for k, _ in ours]
    assert lengths == [8, 25, 40] * 2 + list(range(9, 19)) == [keys for flash, _, keys in theirs if flash]
    assert not any(math for _, math, _ in theirs)
    assert all((tensor.transpose(1, 2) if heads_first else tensor).is_contiguous() for pair in ours for tensor in pair)


def test_the_suites_own_series_outlast_the_clock_without_repeating(monkeypatch):
    needed = 4 + EagerClock.rounds * EagerClock.most_samples
    shapes = []
    monkeypatch.setattr(rapt, "attention", lambda q, k, v, **_: shapes.append(k.shape))
    monkeypatch.setattr(rapt, "plan_paged", lambda q, k, v, table, *_, **__: shapes.append((len(q), len(table))))
    for case in select_cases(["host/decode-*", "host/plan-new"]):
        shapes.clear()
        workload = replace(case.shape, heads=1, kv_heads=1, dim=1)
        workload.rapt(workload.make_inputs(Draw(CPU)), None).timed.time_next(needed)
        assert len(set(shapes)) == needed


def test_each_plan_is_for_new_tensors_and_sizes_and_is_not_run(monkeypatch):
    plans, runs = spy(monkeypatch, rapt, "plan_paged"), spy(monkeypatch, rapt.PagedPlan, "run")
    assert [name for name, entry in run(PLANS).items() if entry.counted_us] == ["rapt", "sdpa"]
    timed = [(q, table, lens, options["q_offsets"]) for (q, _, _, table, lens), options in plans[len(runs) :]]
    assert len(timed) == 10 and len({tensor.data_ptr() for step in timed for tensor in step[1:]}) == 30
    assert all(len(a[0]) != len(b[0]) and len(a[1]) != len(b[1]) for a, b in pairwise(timed))


def test_a_decode_that_is_wrong_at_one_length_does_not_count(monkeypatch):
    attention = rapt.attention
    monkeypatch.setattr(rapt, "attention", lambda q, k, v, **_: attention(q, k[:, :32], v[:, :32]))
    assert run(DECODE, peers=())["rapt"].status is Status.WRONG


def test_a_wrong_plan_does_not_count(monkeypatch):
    plan = rapt.plan_paged
    monkeypatch.setattr(rapt, "plan_paged", lambda *tensors, causal, **options: plan(*tensors, **options))
    assert run(PLANS, peers=())["rapt"].status is Status.WRONG


@pytest.mark.parametrize(("workload", "dropout"), [(GPT2, 0.1), (VIT, 0.0)])
def test_a_model_is_checked_without_dropout_and_trained_with_its_own(workload, dropout, monkeypatch):
    pytest.importorskip("transformers")
    ours = spy(monkeypatch, rapt, "attention", lambda q, *_, dropout_p, **__: (q.dtype, dropout_p))
    theirs = spy(monkeypatch, functional, "scaled_dot_product_attention", lambda *_, dropout_p, **__: dropout_p)
    steps = spy(monkeypatch, torch.optim.AdamW, "zero_grad", lambda own: len(own.state))
    found = run(workload)
    assert [(name, entry.reason) for name, entry in found.items() if entry.time_us] == [("rapt", None), ("sdpa", None)]
    assert ours == [(torch.bfloat16, 0.0)] * 4 + [(torch.bfloat16, dropout)] * 20
    assert theirs == [0.0] * 8 + [dropout] * 20
    assert len(steps) == 20 and all(steps)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [(lambda out: out * torch.nan, "the loss is nan"), (lambda out: 0.8 * out + 0.2 * out.detach(), "a gradient's")],
)
def test_a_wrong_loss_or_gradient_does_not_count(spoil, said, monkeypatch):
    pytest.importorskip("transformers")
    attention = rapt.attention
    monkeypatch.setattr(rapt, "attention", lambda *tensors, **options: spoil(attention(*tensors, **options)))
    entry = run(GPT2, peers=())["rapt"]
    assert entry.status is Status.WRONG and said in entry.reason


@pytest.mark.parametrize(("model", "trains"), [("HunyuanVideo", False), ("Qwen-Image", True)])
def test_a_diffusion_step_counts_only_with_its_mask(model, trains, monkeypatch):
    pytest.importorskip("diffusers")
    workload, attention = DiffusionStep(model, (1, 2, 3), trains, heads=1), rapt.attention
    calls = spy(monkeypatch, rapt, "attention", lambda q, *_, **__: q.requires_grad)
    assert all(entry.counted_us for entry in run(workload, peers=("sdpa",)).values())
    assert calls == [False] * 2 + [trains] * 10
    monkeypatch.setattr(rapt, "attention", lambda *tensors, mask, **options: attention(*tensors, **options))
    assert run(workload, peers=())["rapt"].status is Status.WRONG


def test_a_model_refuses_a_forced_pipeline():
    pytest.importorskip("transformers")
    assert run(GPT2, peers=(), pipelines=["torch"])["rapt torch"].status is Status.REFUSED


def test_the_descriptions_are_of_transformers_defaults():
    library = pytest.importorskip("transformers")
    gpt2, vit = library.GPT2Config(), library.ViTConfig()
    assert (gpt2.n_layer, gpt2.n_embd, gpt2.n_positions, gpt2.attn_pdrop) == (12, 768, 1024, 0.1)
    assert (vit.num_hidden_layers, vit.hidden_size, vit.image_size, vit.patch_size) == (12, 768, 224, 16)


def test_without_transformers_the_models_are_skipped_and_the_rest_is_reported(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    training = replace(all_cases()["host/training-1x128"], shape=dense(1, 16, 2, dim=16), peers=("sdpa",))
    record = Run("rapt bench host", describe_environment(CPU), Ceilings(1, 1, 1))
    bench = Bench(CPU, host_clock=BriefClock(), eager_clock=BriefClock())
    assert run_and_report(record, [training, *select_cases(["host/step-*"])], bench, None)
    printed = capsys.readouterr().out
    assert "sdpa (missing)" not in printed and "sdpa missing:" in printed
    assert "rapt missing: transformers is not installed" in printed
    assert f"host: {Measure.HOST}" in printed and f"host: {Measure.EAGER}" in printed
    assert [bool(result.ratio(result.entries[0])) for result in record.results] == [True, True, False, False]
