"""The benchmark's DeepSeek-V4 cases: small copies run as the real ones do, and each check can fail."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from dsv4_models import TINY
from offline import absent_gpu
from test_bench import CEILINGS, CPU, entries, fake_bench, taking

from rapt.bench.contenders import Contender
from rapt.bench.dsv4.fp8_decode import Fp8Decode
from rapt.bench.dsv4.indexer import Scores, TopK
from rapt.bench.dsv4.layer import LayerStep
from rapt.bench.dsv4.layer_training import LayerTraining
from rapt.bench.dsv4.sparse import Sparse
from rapt.bench.dsv4.sparse_backward import SparseBackward
from rapt.bench.dsv4.suites import dsv4_cases
from rapt.bench.dsv4.writes import StateUpdate, Translation, WindowWrite
from rapt.bench.peers.flashmla_paths import BUILDS
from rapt.bench.results import Run, Status, describe_environment
from rapt.bench.runner import Bench, run_case
from rapt.bench.workload import Draw
from rapt.cli.app import run
from rapt.cli.bench import run_and_report
from rapt.integrations import flash_mla
from rapt.problem.hardware import TARGETS

CASES = {case.name: case for case in dsv4_cases()}
# One of each kind.
SAMPLES = [
    "dsv4-sparse/ragged-177-48heads",
    "dsv4-sparse/fp8-v32-128",
    "dsv4-top-k/64x1000-of-256k",
    "dsv4-scores/speculative-32x16k",
    "dsv4-translate/256x2048",
    "dsv4-rings/window-prefill-32",
    "dsv4-rings/csa-drafts-256",
    "dsv4-layer/csa-32x64k",
]
LIMITS = {
    Sparse: {"tokens": 2, "rows": 70, "pool_rows": 90},
    SparseBackward: {"tokens": 2, "heads": 16, "rows": 70, "pool_rows": 90},
    LayerTraining: {"tokens": 130},
    Fp8Decode: {"tokens": 2, "heads": 16, "rows": 70, "pool_rows": 90},
    TopK: {"rows": 2, "length": 90, "k": 8, "spare_columns": 7},
    Scores: {"requests": 2, "new_tokens": 9, "entries": 128, "spare_entries": 70, "heads": 16, "dim": 32},
    Translation: {"tokens": 3, "topk": 100, "entries": 256},
    WindowWrite: {"sequences": 2, "new_tokens": 7, "ring": 5},
    StateUpdate: {"sequences": 2, "new_tokens": 5},
    LayerStep: {"sequences": 2, "context": 384, "spare_length": 256},
}


def shrunk(name, **changes):
    case = CASES[name]
    sizes = {field: min(getattr(case.shape, field), most) for field, most in LIMITS[type(case.shape)].items()}
    if type(case.shape) in (Sparse, SparseBackward):
        sizes |= {"dim": case.shape.dim // 8, "v_dim": case.shape.v_dim // 8}
    if isinstance(case.shape, LayerStep | LayerTraining):
        sizes["sizes"] = tuple(TINY.items())
    return replace(case, shape=replace(case.shape, **sizes, **changes))


@pytest.fixture(autouse=True)
def _no_collection(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)


def faults(result):
    return {entry.name: entry.reason for entry in result.entries if entry.status is not Status.OK}


@pytest.mark.parametrize("name", CASES)
def test_rapt_and_pytorchs_peers_are_right_on_a_small_copy(name, monkeypatch):
    for module in ("bench.peers.triton_sparse", "kernels.portable.dsv4.translate", "kernels.portable.dsv4.rings"):
        monkeypatch.setitem(sys.modules, f"rapt.{module}", None)
    case = shrunk(name)
    (result,) = run_case(case, fake_bench())
    needs_a_gpu = ("triton", "64-slot-tiles", "run-time-strides", *BUILDS)
    assert {name: reason for name, reason in faults(result).items() if not name.startswith(needs_a_gpu)} == {}
    assert all(entry.status is not Status.FAILED for entry in result.entries)
    assert len(result.entries) == len(case.pipelines) + len(case.peers) and result.bytes_moved > 0


@pytest.mark.parametrize("name", [*SAMPLES, "dsv4-sparse/decode-flash-1", "dsv4-sparse-backward/v32-4k"])
def test_the_kernels_are_right_on_a_small_copy(name, kernel_device):
    # The baseline's bf16 products would be wrong in the interpreter.
    case = shrunk(name, **({"dtype": torch.float16} if name.startswith("dsv4-sparse") else {}))
    peers = [peer for peer in case.peers if peer not in BUILDS]
    (result,) = run_case(case, replace(fake_bench(pipelines=["auto"], peers=peers), device=kernel_device))
    assert faults(result) == {}
    assert not (result.entries[0].pipeline or "").startswith("torch")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dsv4-layer/csa-1x4k", "dsv4-top-k/64x16k", "dsv4-translate/1x16"])
def test_real_cases_can_be_captured_and_timed(name):
    (result,) = run_case(CASES[name], Bench())
    assert faults(result) == {} and result.ratio(result.entries[0]) > 0


@pytest.mark.parametrize("name", SAMPLES)
def test_a_wrong_last_row_is_caught(name):
    workload = shrunk(name).shape
    inputs = workload.make_inputs(Draw(CPU))
    check, result = workload.make_check(inputs), workload.rapt(inputs, None).run()
    assert check(result).fault is None
    last = (result[-1] if isinstance(result, tuple) else result)[-1:]
    last.mul_(1.1) if last.is_floating_point() else last.sub_(1).abs_()
    assert check(result).fault


@pytest.mark.parametrize("name", ["dsv4-sparse-backward/flash-4k", "dsv4-training/hca-4k"])
def test_each_wrong_gradient_is_caught(name):
    workload = shrunk(name).shape
    inputs = workload.make_inputs(Draw(CPU))
    check, gradients = workload.make_check(inputs), workload.rapt(inputs, None).run()
    assert check(gradients).fault is None
    for wrong in gradients:
        for factor in (1.1, torch.nan):
            assert check(tuple(factor * each if each is wrong else each for each in gradients)).fault


def test_a_backward_pass_is_set_against_the_forward():
    (result,) = run_case(shrunk("dsv4-sparse-backward/flash-4k"), fake_bench(pipelines=["torch.sparse"]))
    assert [entry.pipeline for entry in result.entries] == ["torch.sparse_backward", "torch.sparse"]
    assert CASES["dsv4-sparse-backward/flash-4k"].work()[0] == 2.5 * CASES["dsv4-sparse/prefill-flash-4k"].work()[0]


@pytest.mark.parametrize("name", ["dsv4-sparse/fp8-flash-8", "dsv4-sparse/fp8-v32-8"])
def test_flashmla_is_called_on_fp8_rows_as_its_interface_asks(name, monkeypatch):
    """The drop-in stands in for it."""
    monkeypatch.setitem(sys.modules, "flash_mla", flash_mla)
    (result,) = run_case(shrunk(name), fake_bench(peers=["flashmla"]))
    assert faults(result) == {} and "flashmla" in entries(result)


def test_the_layers_check_sees_wrong_picks_but_not_close_calls():
    workload = replace(shrunk("dsv4-layer/csa-32x64k").shape, sizes=tuple((TINY | {"index_topk": 32}).items()))
    inputs = workload.make_inputs(Draw(CPU))
    check, keys = workload.make_check(inputs), inputs.state.compressors[1].pool
    keys.add_(torch.randn_like(keys), alpha=0.05)
    assert check(inputs.run(None)).fault is None
    keys.neg_()
    assert check(inputs.run(None)).fault


@pytest.mark.offline
def test_the_baselines_largest_config_fits_an_h100():
    workload = Sparse(2, 64, 640, 9)
    baseline = workload.peers()["triton 64x64w8s3"](workload.make_inputs(Draw(CPU)))
    with absent_gpu("sm90") as launches:
        baseline.run()
    assert launches[0].shared_bytes <= TARGETS["sm90"].shared_bytes


def test_a_case_whose_inputs_fail_is_a_failure_and_not_a_crash(monkeypatch):
    monkeypatch.setattr(TopK, "make_inputs", lambda *_: 1 / 0)
    (result,) = run_case(shrunk("dsv4-top-k/64x16k"), fake_bench())
    assert result.entries[0].status is Status.FAILED and "ZeroDivisionError" in result.entries[0].reason


def test_only_a_peers_best_config_is_kept(monkeypatch):
    def config(us, factor=1):
        return lambda scores: Contender(taking(us, lambda: (factor * scores).topk(3).indices))

    configs = {"plain a": config(40), "plain b": config(20), "plain wrong": config(1, -1), "plain broken": None}
    monkeypatch.setattr(TopK, "peers", lambda _: configs)
    (result,) = run_case(TopK(2, 9, 3).case("tiny", "any"), fake_bench())
    assert [(entry.name, entry.time_us) for entry in result.entries] == [("rapt", 10), ("plain b", 20)]


def test_a_kernel_that_never_ran_is_launched_only_when_asked_for():
    (result,) = run_case(shrunk(SAMPLES[0]), fake_bench(peers=()))
    assert list(entries(result)) == ["rapt"]


def test_another_calls_pipeline_stands_for_its_back_end():
    (result,) = run_case(shrunk(SAMPLES[0]), fake_bench(pipelines=["torch.forward"], peers=()))
    assert entries(result)["rapt torch.forward"].pipeline == "torch.sparse"


def test_work_is_counted_as_the_targets_count_it():
    assert CASES["dsv4-sparse/decode-flash-128"].work()[0] == 4 * 512 * 64 * 640 * 128
    assert Sparse(2, 1, 4, 100, 8, 8, ragged=True).flops() == 4 * 8 * (4 + 2)
    assert Scores(1, 5, 64, heads=1, dim=8).flops() == 2 * 8 * (63 + 4 * 64)


def test_listing_report_and_json(capsys, tmp_path):
    assert run(["bench", "--list", "dsv4-*"]) == 0
    listed = capsys.readouterr().out
    assert all(name in listed for name in CASES) and "gather, triton" in listed
    report, path = Run("rapt bench", describe_environment(CPU), CEILINGS), tmp_path / "run.json"
    assert run_and_report(report, list(map(shrunk, SAMPLES)), fake_bench(peers=()), path)
    assert "dsv4-layer: device time" in capsys.readouterr().out
    saved = json.loads(path.read_text())["results"]
    assert [result["case"] for result in saved] == SAMPLES
    assert (saved[0]["task"], saved[0]["shape"]["heads"]) == ("sparse attention", 48)
