"""A sample with every kernel in it compiles under a Triton other than the pinned one, and is sound there.

    make test-triton TRITON=3.8.0

The other lanes check the pinned release, which is the oldest, at length.
"""

import os
import re
from functools import partial

import calls
import checks
import gradients
import mods
import pytest
import torch
from calls import SERVING, Geometry
from conftest import Backend
from offline import absent_gpu

import rapt
from rapt import dsv4
from rapt.problem.hardware import TARGETS
from rapt.tuning.families import FAMILIES
from rapt.tuning.variants import variants

RELEASE = os.environ.get("TRITON_UNDER_TEST")
pytestmark = pytest.mark.skipif(RELEASE is None, reason="runs by make test-triton")

# The Hopper kernels were fitted to the pinned release's ptxas. Later ones keep some scalars in local memory.
MOST_SPILLED_BYTES = 96


def sequences(geometry=SERVING, lengths=((2048, 2048),) * 2):
    return calls.random_sequences(lengths, "cpu", geometry)


def forward(pipeline, call, **options):
    call.fn(**call.arguments | options, pipeline=pipeline, return_lse=True)


def train(pipeline, call, **options):
    arguments = call.arguments | options
    out = call.fn(**arguments | gradients.leaves_of(arguments), pipeline=pipeline)
    out.backward(torch.zeros_like(out))


def serve_fp8():
    call = calls.quantised(calls.paged(sequences(lengths=[(1, 2048)] * 2), decode=True), 0.5, torch.ones(2))
    forward("portable", call)


def append():
    call, new = calls.paged(sequences(lengths=[(3, 20)])), torch.zeros(3, 2, 128, dtype=torch.bfloat16)
    rapt.append_kv(new, new, **{name: value for name, value in call.arguments.items() if name != "q"})


def assign():
    offsets = torch.zeros(4, dtype=torch.int32)
    rapt.schedule.assign_tiles(offsets, offsets, max_tokens=900, num_heads=5, tile_size=128, num_buckets=132)


def biased():
    return calls.dense(sequences(Geometry(dim=32), [(64, 64)] * 16), pad=0).replace(bias=torch.zeros(1, 1, 64, 64))


def functions():
    return {
        "score_mod": mods.relative_bias(torch.zeros(4, 9, requires_grad=True)),
        "mask_mod": mods.by_request_and_head,
    }


@torch.no_grad()
def dsv4_step():
    """The layer's own kernels, the indexer's and top-k's."""
    config = dsv4.Config(layer_kinds=["csa"], hidden_size=16, o_lora_rank=2)
    layer = dsv4.Attention(config, 0, device="meta", dtype=torch.bfloat16).to_empty(device="cpu")
    step = dsv4.Cache(config, max_sequences=1, max_length=262144, blocks=1, dtype=torch.bfloat16).reserve_step(1, 1)
    layer(torch.empty(step.tokens, 16, dtype=torch.bfloat16), step)


def rotate():
    from rapt.kernels.portable.cache import rotary

    x, table = torch.empty(2, 3, 8, 128, dtype=torch.bfloat16), torch.empty(9, 48)
    rotary.rotate(x, torch.zeros(2, 3, dtype=torch.int32), table, table, True, torch.empty_like(x))


def first_variant(pipeline):
    next(variants([TARGETS["sm90"]], pipeline)).launch(torch.device("meta"))


# The target, and what to call.
CASES = {
    "hopper-128": ("sm90", lambda: train("hopper", calls.dense(sequences()), causal=True)),
    "hopper-64": ("sm90", lambda: train("hopper", calls.dense(sequences(Geometry(8, 2, 64))))),
    "hopper-192": ("sm90", lambda: train("hopper", calls.dense(sequences(Geometry(8, 2, 192, 128))), causal=True)),
    "hopper-256": ("sm90", lambda: train("hopper", calls.dense(sequences(Geometry(8, 2, 256))), deterministic=True)),
    "hopper-paged": ("sm90", lambda: forward("hopper", calls.paged(sequences()), window=(100, 0), softcap=30.0)),
    "portable-bias": ("sm80", lambda: train("portable", biased(), sinks=torch.zeros(4))),
    "hopper-mask": ("sm90", lambda: train("hopper", calls.dense(sequences()), mask=torch.ones(2048, dtype=torch.bool))),
    "portable-functions": ("sm80", lambda: train("portable", biased(), **functions())),
    "portable-fp8": ("gfx942", serve_fp8),
    "append": ("sm90", append),
    "merge": ("sm90", lambda: rapt.merge(torch.zeros(2, 5, 8, 64).unbind(), torch.zeros(2, 5, 8).unbind())),
    "assign": ("sm90", assign),
    "dsv4": ("sm90", dsv4_step),
    "rotary": ("sm90", rotate),
}
# Any other pipeline in the catalog gets a case by itself.
COVERED = ("hopper.forward", "hopper.backward", "portable.forward", "portable.backward")
CASES |= {
    pipeline.name: ("sm90", partial(first_variant, pipeline.name))
    for family in FAMILIES
    for pipeline in family.impls
    if pipeline.name not in COVERED and not pipeline.name.startswith("torch.")
}


def compile_case(name):
    target, call = CASES[name]
    with absent_gpu(target) as launches:
        call()
    return launches


@pytest.mark.offline
def test_the_release_is_the_one_asked_for():
    import triton

    assert triton.__version__ == RELEASE


@pytest.mark.offline
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", CASES)
def test_kernels_compile_quietly_and_are_sound(case):
    launches = compile_case(case)
    assert launches
    for launch in launches:
        assert launch.shared_bytes <= TARGETS[CASES[case][0]].shared_bytes, launch.name
    in_gluon = [launch for launch in launches if launch.function.startswith("hopper_")]
    assert in_gluon or not case.startswith("hopper")
    for launch in in_gluon:
        assert set(launch.barriers_are_live) == {True}, launch.name
        assert launch.spilled_bytes <= MOST_SPILLED_BYTES, launch.name
        # Where ptxas cannot overlap the products, it waits after each instruction.
        sass = launch.cuobjdump("-sass")
        assert 0 < sass.count("WARPGROUP.DEPBAR") < sass.count("HGMMA") / 2, launch.name
        # Barriers 7 to 13 belong to the rings of channel.py, which name them in registers or with a predicate.
        assert not re.search(r"^\s*bar(rier)?\.sync\s+([7-9]|1[0-3])\b", launch.kernel.asm["ptx"], re.M), launch.name


@pytest.mark.offline
@pytest.mark.parametrize("case", ["hopper-128", "hopper-256"])
def test_triton_adds_no_stall_to_the_main_loops(case):
    code = {launch.kernel.name: launch.kernel.asm for launch in compile_case(case)}
    steps = re.findall(r"bar\.sync 1[45], 256|fence\.proxy\.async|wgmma\.mma_async", code["hopper_forward"]["ptx"])
    assert "bar.sync 14, 256" in steps and "bar.sync 14, 256 fence" not in " ".join(steps)

    backward = code["hopper_backward"]
    consumers = backward["ttgir"].partition("ttg.warp_specialize")[2].partition("partition0")[0]
    written = len(re.findall(r"\b(gpu|ttg)\.barrier\b", consumers))
    past_the_start = re.split(r"setmaxnreg\.inc\S+\s+240", backward["ptx"], maxsplit=2)[2]
    assert written and len(re.findall(r"bar\.sync\s+0, 256", past_the_start)) == written


@pytest.mark.offline
def test_the_plain_forward_kernel_hardly_spills():
    (launch,) = [launch for launch in compile_case("hopper-128") if launch.function == "hopper_forward"]
    assert launch.spilled_bytes <= 32


@pytest.mark.interpreter
def test_the_interpreter_plans_and_attends():
    call = calls.varlen(calls.random_sequences([(3, 20), (1, 5)], "cpu", Geometry(1, 1, 16)))
    checks.check(Backend("portable", torch.device("cpu")), call, causal=True)
