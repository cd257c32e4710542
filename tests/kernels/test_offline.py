"""Kernels compile for each supported GPU and fit it. The interpreter accepts much that the compiler does not.

The cases are variants from the catalog. A compilation takes seconds, so by default a sample runs: the kinds of call
that are hardest on each architecture, and its largest tile. `RAPT_COMPILE=defaults` adds every variant with its default
tile, and `RAPT_COMPILE=all` every tile; `-k` narrows those down by the words of a variant's name.
"""

import os
import re

import calls
import pytest
import torch
from calls import SERVING
from offline import absent_gpu

import rapt
from rapt.kernels.portable.architectures import ARCHITECTURES, has_compiler
from rapt.kernels.portable.forward import config as portable
from rapt.problem.hardware import TARGETS
from rapt.problem.tensors import FP8_CACHES
from rapt.tuning.families import FAMILIES
from rapt.tuning.variants import Point, variants

pytestmark = pytest.mark.offline

GPUS = [target for architecture in ARCHITECTURES for target in architecture.targets]
# The planner is the slowest kernel to compile and varies little, so the sample has it only where this marks a case.
PLANNED = " +planner"
SAMPLE = {
    "sm90 hopper.forward": [
        "fp16 64 dense plain",
        "bf16 128 dense plain",
        "bf16 256 dense plain",
        "bf16 128 varlen window+softcap" + PLANNED,
        "bf16 128 prefill plain",
        "bf16 256 prefill pages-of-48",
        "bf16 128 decode plain",
        "fp16 64 decode pages-of-256",
        "bf16 128 prefill tree",
        "bf16 128 prefill invariant" + PLANNED,
        "bf16 128 dense dropout",
        "bf16 96 varlen plain",
        "bf16 192/128 prefill plain",
        "bf16 512 padded plain",
        "bf16 128 padded bias",
        "bf16 128 prefill pages-of-1",
        "bf16 128 dense functions",
        "bf16 128 varlen max-logits",
        "bf16 128 dense quantize-qk",
        "bf16 128 varlen quantize-qkv",
        "bf16 128 dense fp8-queries",
    ],
    "sm80 portable.forward": [
        "bf16 128 dense plain",
        "bf16 128 decode plain" + PLANNED,
        "bf16 128 decode everything",
        "bf16 128 decode e5m2-cache",
    ],
    "sm86 portable.forward": [
        "bf16 128 dense plain",
        "bf16 256 prefill pages-of-48",
        "bf16 256 dense quantize-qkv",
        "bf16 128 padded everything" + PLANNED,
        "fp32 256 varlen plain",
        "fp32 512 dense plain",
        "bf16 576/512 dense plain",
        "bf16 576/512 prefill latent",
    ],
    "sm89 portable.forward": ["bf16 128 decode fp8-cache", "bf16 128 prefill tree+window" + PLANNED],
    "sm90 portable.forward": [
        "bf16 256 dense plain",
        "bf16 128 decode plain",
        "bf16 128 prefill tree",
        "bf16 128 prefill invariant",
        "bf16 128 padded everything",
        "bf16 128 decode everything",
        "bf16 192/128 varlen plain",
        "bf16 576/512 prefill latent",
    ],
    "sm100 portable.forward": ["bf16 576/512 dense plain", "bf16 128 prefill plain" + PLANNED],
    "sm120 portable.forward": ["bf16 128 decode fp8-cache"],
    "gfx942 portable.forward": [
        "bf16 256 dense plain",
        "bf16 128 varlen window+softcap" + PLANNED,
        "bf16 128 decode plain",
        "fp32 256 varlen plain",
        "fp32 576/512 dense plain",
        "bf16 128 decode everything",
        "bf16 576/512 dense plain",
        "bf16 576/512 prefill latent",
    ],
    "gfx950 portable.forward": [
        "bf16 128 prefill plain",
        "bf16 128 prefill invariant" + PLANNED,
        "bf16 128 padded everything",
        "bf16 128 decode everything",
        "bf16 576/512 prefill latent",
    ],
    "gfx1250 portable.forward": ["bf16 128 decode plain" + PLANNED],
    "sm90 portable.whole_k": ["fp16 64 varlen plain", "bf16 256 dense plain"],
    "sm86 portable.whole_k": ["bf16 256 padded everything"],
    "sm100 portable.whole_k": ["bf16 128 dense plain"],
    "sm90 hopper.whole_k": ["bf16 128 dense plain", "bf16 128 varlen plain", "bf16 128 varlen dropout"],
    "sm90 hopper.latent": ["bf16 576/512 prefill latent"],
    "sm90 hopper.sparse": ["bf16 512 lists plain", "bf16 576/512 ragged-lists fp8-rows"],
    "sm120 portable.sparse": ["bf16 576/512 ragged-lists softcap"],
}


def names_of(sample):
    return [f"{kernel} {point}" for kernel, points in sample.items() for point in points]


def find(name):
    """Skips where this Triton has no compiler for the target, and fails if the catalog has no such variant."""
    target, pipeline, *point = name.split()
    if not has_compiler(TARGETS[target]):
        pytest.skip(f"this Triton does not compile for {target}")
    (variant,) = (own for own in variants([TARGETS[target]], pipeline) if own.point == Point(*point))
    return variant


def assert_fit(launches, target):
    for launch in launches:
        assert launch.shared_bytes <= TARGETS[target].shared_bytes, launch.name
        assert (getattr(launch.kernel.metadata, "tmem_size", None) or 0) <= 512, launch.name


def assert_sound_hopper_kernel(launch):
    assert "wgmma.mma_async" in launch.kernel.asm["ptx"], launch.name
    assert set(launch.barriers_are_live) == {True}, launch.name
    assert launch.spilled_bytes == 0, launch.name


def compile_and_check(variant, with_planner=False):
    """Returns the launches of the kernels that multiply."""
    target = variant.hardware.arch
    with absent_gpu(target, lambda launch: with_planner or launch.function != "plan_work") as launches:
        variant.launch(torch.device("meta"))
    compiled = [launch for launch in launches if launch.kernel]
    assert_fit(compiled, target)
    main = [launch for launch in compiled if re.search(r"tt\.dot|group_dot|gen5_mma", launch.kernel.asm["ttgir"])]
    main = [launch for launch in main if "quantize" not in launch.function]  # their product is a rotation
    assert main and all(launch.module.startswith(f"rapt.kernels.{variant.impl.backend}.") for launch in main)
    if variant.impl.backend == "hopper":
        for launch in main:
            assert_sound_hopper_kernel(launch)
    return main


def check_named(name):
    compile_and_check(find(name.removesuffix(PLANNED)), name.endswith(PLANNED))


@pytest.mark.parametrize("name", names_of(SAMPLE))
def test_hard_variants_compile_and_fit(name):
    check_named(name)


@pytest.mark.parametrize(
    ("target", "point", "products"),
    [
        ("sm90", "128 dense quantize-qkv", {"s8", "e4m3"}),
        ("sm89", "64 dense fp8-queries", {"e4m3"}),
        ("sm80", "64 dense fp8-queries", {"f16"}),
    ],
)
def test_eight_bit_modes_use_the_tensor_cores_that_a_target_has(target, point, products):
    (launch,) = compile_and_check(find(f"{target} portable.forward bf16 {point}"))
    assert set(re.findall(r"mma\S*\.(s8|e4m3|b?f16)\.\1", launch.kernel.asm["ptx"])) == products
    assert launch.spilled_bytes == 0


@pytest.mark.parametrize("target", [architecture.targets[0] for architecture in ARCHITECTURES])
def test_the_largest_tile_that_a_table_may_pin_fits(target):
    find(f"{target} portable.forward bf16 128 dense plain")

    def bound(variant):
        return portable.footprint(variant.problem, variant.hardware, variant.tile).shared_bytes

    offered = variants([TARGETS[target]], "portable.forward", every_tile=True)
    largest = max((variant for variant in offered if variant.tile and variant.point.dtype == "bf16"), key=bound)
    compile_and_check(largest)


@pytest.mark.parametrize("name", ["hopper.latent bf16 576/512 prefill latent", "hopper.forward bf16 128 prefill plain"])
def test_an_sm_holds_several_programs_of_the_combine_kernel(name):
    with absent_gpu("sm90", lambda launch: launch.function == "split_kv_combine") as launches:
        find(f"sm90 {name}").launch(torch.device("meta"))
    combine = launches[-1]
    assert combine.spilled_bytes == 0
    assert 65536 // (combine.registers * 32 * combine.kernel.metadata.num_warps) >= 5


def beyond_the_sample():
    wanted = os.environ.get("RAPT_COMPILE")
    if wanted not in (None, "defaults", "all"):
        raise ValueError(f"RAPT_COMPILE is {wanted!r}; it must be defaults or all")
    every = variants(map(TARGETS.get, GPUS), every_tile=wanted == "all") if wanted else ()
    return [pytest.param(variant, id=variant.name) for variant in every if variant.impl.backend != "torch"]


@pytest.mark.parametrize("variant", beyond_the_sample())
def test_every_variant_compiles_and_fits(variant):
    compile_and_check(variant, with_planner=True)


def test_the_sample_has_every_pipeline_and_every_gpu():
    from test_offline_backward import SAMPLE as BACKWARD_SAMPLE

    targets, pipelines = map(set, zip(*(kernel.split() for kernel in SAMPLE | BACKWARD_SAMPLE), strict=True))
    assert targets == set(GPUS) == {target for target, hardware in TARGETS.items() if hardware.is_gpu}
    assert pipelines == {
        pipeline.name for family in FAMILIES for pipeline in family.impls if pipeline.backend != "torch"
    }


def tiles_in_flight(launch, tile):
    """For each loop over blocks: how many whole K and V tiles have been asked for, and not awaited, at its products."""
    code, whole = launch.kernel.asm["ttgir"], f"{tile.keys}x128x"
    counts = []
    product = r".*?(?:tt\.dot|warp_group_dot) [^\n]*"
    for before, between in re.findall(rf"(scf\.for {product})({product})", code, re.DOTALL):
        if waits := re.findall(r"async_wait .*num = (\d+)", before + between):
            # Each copy is a whole tile and a group of its own, so the groups left pending are tiles.
            copies = re.findall(r"async_copy_global_to_local .*", code)
            assert all(whole in copy for copy in copies) and len(copies) == code.count("async_commit_group")
            counts.append(min(map(int, waits)))
        else:
            # A load into registers is awaited where its result is first used.
            loads = re.findall(rf"(%\w+) = \S*(?:buffer_load|tt\.load) .*{whole}", before)
            counts.append(sum(len(re.findall(rf"{load}\b", before + between)) == 1 for load in loads))
    return counts


@pytest.mark.parametrize("target", ["sm80", "sm90", "gfx942"])
def test_whole_k_has_the_next_block_in_flight_during_this_one_s_products(target):
    variant = find(f"{target} portable.whole_k bf16 128 dense plain")
    default = variant.impl.tiles.choices(variant.problem, variant.hardware)[0]
    (ahead,) = compile_and_check(variant)
    assert tiles_in_flight(ahead, default) == [2, 2]  # K and V, in the inner loop and in that of the edges
    # On sm90 some addresses wait in local memory during the inner loop. A spilled tile would be far more.
    assert target.startswith("gfx") or ahead.spilled_bytes <= (128 if target == "sm90" else 0)
    (behind,) = compile_and_check(variant._replace(tile=default._replace(lookahead=default.lookahead - 1)))
    assert tiles_in_flight(behind, default) == [0, 0]


def sequences(lengths):
    return calls.random_sequences(lengths, "cpu", SERVING)


@pytest.mark.parametrize("target", GPUS)
def test_cache_writes_compile(target):
    find(f"{target} portable.forward bf16 128 decode plain")
    plain = calls.paged(sequences([(3, 20)]))
    new = torch.zeros(3, 2, 128, dtype=torch.bfloat16)
    for call in (plain, *(calls.quantised(plain, 0.5, torch.ones(2), dtype) for dtype in FP8_CACHES)):
        with absent_gpu(target) as launches:
            rapt.append_kv(new, new, **{name: value for name, value in call.arguments.items() if name != "q"})
            own = {name: value for name, value in call.arguments.items() if name.startswith(("k_", "v_"))}
            rapt.write_kv(new, new, slots=torch.arange(3), **own)
        assert len(launches) == 2
        assert_fit(launches, target)


@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_only_the_first_grid_axis_passes_65535(backend):
    requests = 65537
    call = calls.paged(sequences([(1, 2048)] * 2), decode=True)
    many = {name: call.arguments[name][:1].repeat_interleave(requests, 0) for name in ("q", "page_table", "kv_lens")}
    with absent_gpu("sm90", wanted=lambda launch: False) as launches:
        call.fn(**call.arguments | many, pipeline=backend, return_lse=True)
    assert launches
    assert [launch.name for launch in launches if max(launch.grid[1:], default=0) > 65535] == []
