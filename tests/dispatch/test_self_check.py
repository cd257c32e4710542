"""Under a Triton that never ran on hardware, a Hopper pipeline proves itself or steps aside."""

import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import calls
import pytest
import torch
from calls import Geometry
from checks import assert_right
from emulator import emulated_h100
from torch.utils.flop_counter import FlopCounterMode

import rapt
from rapt.cli.app import run
from rapt.dispatch import self_check
from rapt.dispatch.impl import Selection
from rapt.kernels.hopper.forward import config as hopper
from rapt.ops.registries import BACKWARD, FORWARD, SPARSE, SPARSE_BACKWARD
from rapt.problem import hardware
from rapt.problem.sparse import SparseProblem
from rapt.reference.sparse import attend_sparse
from rapt.runtime import releases
from rapt.runtime.replay.replays import Replays
from rapt.tuning.families import COMMON_CALL

pytestmark = pytest.mark.filterwarnings("error:Rapt will not use")

H100 = hardware.TARGETS["sm90"]


@pytest.fixture(autouse=True)
def _unproven_triton(monkeypatch):
    monkeypatch.setattr(releases, "triton_release", lambda: "3.99.0")
    monkeypatch.setattr(self_check, "failures", {})
    monkeypatch.setattr(self_check, "_trusted", set())


class FakeH100:
    """PyTorch does every pipeline's work. A fault gets the operands afterwards, to spoil them or to raise."""

    def __init__(self):
        self.launched, self.faults = [], {}

    def launch(self, selection, operands):
        self.launched.append(selection.impl.name)
        passes = (SPARSE, SPARSE_BACKWARD) if isinstance(selection.problem, SparseProblem) else (FORWARD, BACKWARD)
        passes[operands.gradients is not None].impls[-1].launch(selection.problem, None, None, operands)
        self.faults.get(selection.impl.name, lambda operands: None)(operands)


@pytest.fixture
def h100(monkeypatch):
    fake = FakeH100()
    monkeypatch.setattr(Selection, "launch", lambda selection, scratch, operands: fake.launch(selection, operands))
    monkeypatch.setattr(Selection, "schedule", lambda *_: None)
    monkeypatch.setattr(Replays, "_trace", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(hardware, "stand_ins", [hardware.TARGETS["sm90"]._replace(index=0)])
    hardware.device_hardware.cache_clear()
    yield fake
    hardware.device_hardware.cache_clear()


def small(store=calls.dense, device="cpu", dim=64):
    """With keys enough to split, so that it is no call for whole-K."""
    return store(calls.random_sequences([(20, 1700)], device, Geometry(2, 2, dim)))


def attend(call, **options):
    assert_right(call, *call.fn(**call.arguments, **options, return_lse=True))


def train(call, **options):
    q = call.arguments["q"].detach().requires_grad_()
    call.fn(**call.arguments | {"q": q}, **options).sum().backward()
    return q.grad


def does_not_compile(operands):
    raise RuntimeError("at 12:4:\n  source") from AttributeError("no {barrier}")


FAULTS = {
    "compile": (does_not_compile, r"did not compile or launch \(AttributeError: no {barrier}\)"),
    "drift": (lambda operands: operands.out.mul_(1.01), "output differs"),
    "one row": (lambda operands: operands.out[-1, -1, -1].zero_(), "output differs"),
    "nan": (lambda operands: operands.lse[0, 0].fill_(torch.nan), "LSE differs"),
}


@pytest.mark.parametrize("store", [calls.dense, calls.varlen, calls.paged])
def test_a_sound_pipeline_is_checked_once_and_leaves_the_generator_alone(h100, store):
    call = small(store)
    state = torch.get_rng_state()
    attend(call)
    attend(call)
    assert h100.launched == ["portable.forward", *["hopper.forward"] * 3]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_proven_triton_is_not_checked(h100, monkeypatch):
    monkeypatch.setattr(releases, "triton_release", lambda: "3.6.0")
    train(small())
    assert h100.launched == ["hopper.forward", "hopper.backward"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_pipeline_steps_aside_and_says_why(h100, fault):
    h100.faults["hopper.forward"], reason = FAULTS[fault]
    call = small()
    assert rapt.explain(call.fn, **call.arguments).pipeline == "hopper.forward" and not h100.launched
    with pytest.warns(RuntimeWarning, match=rf"hopper.forward.*Triton 3.99.0.*{reason}"):
        attend(call)
    attend(call)
    assert h100.launched.count("hopper.forward") == 1
    report = rapt.explain(call.fn, **call.arguments)
    assert report.pipeline.startswith("portable.") and "failed its self-check" in report.rejected["hopper.forward"]
    for forced in ("hopper.forward", "hopper"):  # the back end's name must not fall to a kernel that nobody asked for
        with pytest.raises(rapt.UnsupportedError, match=reason):
            attend(call, pipeline=forced)


def test_the_tile_that_a_table_chose_is_the_one_checked(h100, monkeypatch):
    buffers, launched = hopper.Buffers(3, 4, 3), []
    selection = FORWARD.select(COMMON_CALL, H100, "hopper")
    tuned = selection._replace(config=hopper.configure_buffers(COMMON_CALL, H100, buffers))
    monkeypatch.setattr(h100, "launch", lambda selection, operands: launched.append(selection.config.tuning))
    FORWARD.make_trial(tuned, H100, torch.device("meta")).own()
    assert [tuning[:3] for tuning in launched] == [buffers] != [selection.config.tuning]


@pytest.mark.interpreter
@pytest.mark.parametrize("registry", [FORWARD, BACKWARD], ids=["forward", "backward"])
def test_the_emulated_kernels_pass(registry):
    """A trial that a right kernel failed would turn the Hopper kernels off under every newer Triton."""
    problem = COMMON_CALL._replace(dtype=torch.float16, kv_dtype=torch.float16, heads=2, dim=64, v_dim=64)
    with emulated_h100():
        machine = hardware.device_hardware(cpu := torch.device("cpu"))
        assert (
            self_check.fault_in(registry.make_trial(registry.select(problem, machine, "hopper"), machine, cpu)) is None
        )


@pytest.mark.interpreter
def test_weights_that_are_rounded_to_fp8_in_another_way_pass():
    half = {"dtype": torch.float16, "kv_dtype": torch.float16}
    problem = COMMON_CALL._replace(**half, heads=1, kv_heads=1, dim=64, v_dim=64, quantize="qkv")
    with emulated_h100():
        machine = hardware.device_hardware(cpu := torch.device("cpu"))
        assert self_check.fault_in(FORWARD.make_trial(FORWARD.select(problem, machine, "hopper"), machine, cpu)) is None


def test_the_backward_pipeline_has_a_check_of_its_own(h100):
    h100.faults["hopper.backward"] = lambda operands: operands.gradients.k[:, :64].zero_()
    call = small()
    with pytest.warns(RuntimeWarning, match=r"hopper.backward.*dK differs"):
        train(call, dropout_p=0.1, softcap=5.0)
    h100.launched.clear()
    train(call)
    assert h100.launched == ["hopper.forward", "portable.backward"]


def test_a_plan_takes_only_a_checked_pipeline(h100):
    h100.faults["hopper.forward"] = does_not_compile
    call = small(calls.paged)
    with pytest.warns(RuntimeWarning, match="hopper.forward"):
        plan = rapt.plan_paged(**call.arguments, invariant=True)
    assert_right(call, plan.run(*(call.arguments[name] for name in ("q", "k_cache", "v_cache"))), None)


@pytest.mark.parametrize(("name", "error"), [("hopper.forward", torch.OutOfMemoryError), ("portable.forward", OSError)])
def test_trouble_that_is_not_the_pipeline_s_is_no_verdict(h100, name, error):
    def fail(operands):
        raise error

    h100.faults[name] = fail
    with pytest.raises(error):
        attend(small())
    h100.faults.clear()
    attend(small())
    assert h100.launched[-3:] == ["portable.forward", "hopper.forward", "hopper.forward"]


def test_the_check_waits_for_the_end_of_a_capture(h100, monkeypatch):
    dense, paged = small(), small(calls.paged)
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_available", lambda: True)
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        attend(dense)
        attend(dense, pipeline="hopper")
        with pytest.raises(rapt.UnsupportedError, match=r"invariant=True ties.*one ordinary call first"):
            attend(paged, invariant=True)
    assert h100.launched == ["portable.whole_k", "hopper.forward"]
    attend(dense)
    assert h100.launched[2:] == ["portable.forward", "hopper.forward", "hopper.forward"]


def test_a_tracer_sees_nothing_of_the_check(h100):
    with FlopCounterMode(display=False) as counter:
        rapt.plan_paged(**small(calls.paged).arguments)
    assert not h100.launched and counter.get_total_flops() == 0


def test_threads_share_one_check_and_wait_for_it(h100):
    def slowly_wrong(operands):
        time.sleep(0.1)
        operands.out.zero_()

    h100.faults["hopper.forward"] = slowly_wrong
    call, start = small(), threading.Barrier(4)

    def first_call(_):
        start.wait()
        attend(call)

    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("always")
        list(pool.map(first_call, range(4)))
    assert h100.launched.count("hopper.forward") == 1
    assert sum("hopper.forward" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(("ragged", "gain"), [(False, 1), (True, 1), (True, 1.1)])
def test_the_sparse_trial_tells_right_from_wrong(monkeypatch, ragged, gain):
    def launch(selection, scratch, operands):
        attend_sparse(selection.problem, operands)
        operands.out.mul_(gain if selection.impl.backend == "hopper" else 1)

    monkeypatch.setattr(Selection, "launch", launch)
    problem, h100 = (
        SparseProblem(torch.bfloat16, 900, 8, 576, 512, 1 << 20, 2048, ragged, 1.0),
        hardware.TARGETS["sm90"],
    )
    trial = SPARSE.make_trial(SPARSE.select(problem, h100, "hopper"), h100, torch.device("cpu"))
    assert (self_check.fault_in(trial) is None) == (gain == 1)


def test_doctor_shows_the_check(h100, capsys):
    pytest.importorskip("triton")  # whose release is made up here, but whose cache the report names
    h100.faults["hopper.backward"] = does_not_compile
    assert run(["doctor"]) == 1
    report = capsys.readouterr().out
    assert "3.99.0" in report and "sm90, 132 processors" in report
    assert all(
        f"hopper.{name} agrees" in report for name in ("forward", "whole_k", "latent", "sparse", "sparse_backward")
    )
    assert "PROBLEM: hopper.backward: it did not compile" in report


def test_doctor_without_a_gpu(monkeypatch, capsys):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run(["doctor"]) == 0
    report = capsys.readouterr().out
    assert str(torch.__version__) in report and "torch.forward" in report and "portable" not in report


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(("store", "dim"), [(calls.dense, 128), (calls.varlen, 64), (calls.paged, 256)])
def test_the_real_kernels_pass(store, dim):
    call = small(store, "cuda", dim)
    state = torch.cuda.get_rng_state()
    attend(call)
    assert "hopper.forward" in self_check._trusted
    if store is not calls.paged:
        assert train(call).isfinite().all() and "hopper.backward" in self_check._trusted
    if store is calls.dense:
        attend(call, pipeline="hopper.whole_k")
        assert "hopper.whole_k" in self_check._trusted
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.gpu
def test_doctor_on_a_gpu():
    assert run(["doctor"]) == 0


def test_a_faulty_sparse_pipeline_is_refused(h100, monkeypatch):
    def launch(selection, operands):
        attend_sparse(selection.problem, operands)
        operands.out.mul_(1.1 if selection.impl.name == "hopper.sparse" else 1)

    monkeypatch.setattr(h100, "launch", launch)
    arguments = torch.ones(1, 1, 512).half(), torch.ones(1, 512).half(), torch.zeros(1, 1, dtype=torch.int32)
    with pytest.warns(RuntimeWarning, match="hopper.sparse"), pytest.raises(rapt.UnsupportedError, match="self-check"):
        rapt.sparse_attention(*arguments, pipeline="hopper")
    assert "self-check" in rapt.explain(rapt.sparse_attention, *arguments).rejected["hopper.sparse"]


@pytest.mark.parametrize("spoilt", ["q", "kv", "sinks"])
def test_a_faulty_sparse_backward_pipeline_steps_aside(h100, spoilt):
    h100.faults["hopper.sparse_backward"] = lambda operands: getattr(operands.gradients, spoilt).mul_(1.1)
    q, kv = torch.ones(1, 1, 512).half().requires_grad_(), torch.ones(1, 512).half()
    out = rapt.sparse_attention(q, kv, torch.zeros(1, 1, dtype=torch.int32))
    with pytest.warns(RuntimeWarning, match="hopper.sparse_backward"):
        out.sum().backward()
    assert h100.launched[-1] == "portable.sparse_backward"
