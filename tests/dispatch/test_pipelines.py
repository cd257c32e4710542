"""The choice among pipelines, whole-K prefetch, and the catalog of variants."""

from pathlib import Path

import calls
import pytest
import torch
from calls import Geometry
from checks import assert_right, dirty_allocations

import rapt
from rapt.cli.app import run
from rapt.dispatch.impl import Impl, Rule
from rapt.dispatch.registry import Registry
from rapt.kernels.portable.forward import config as portable
from rapt.ops import registries
from rapt.problem.features import Feature
from rapt.problem.hardware import TARGETS
from rapt.runtime import releases
from rapt.tuning.families import COMMON_CALL
from rapt.tuning.support import CONDITIONS_HEADER, SUPPORT_HEADER, hopper_conditions, support_rows
from rapt.tuning.variants import variants

H100 = TARGETS["sm90"]


def toy(name, takes=range(100), prefers=range(100)):
    """A pipeline whose problems are numbers."""
    rule = Rule(lambda problem, _: problem in takes, "refuses {problem}")
    preference = Rule(lambda problem, _: problem in prefers, "dislikes {problem}")
    return Impl(name, None, (), (rule,), (preference,), lambda problem, _: -problem)


TOYS = (
    toy("hopper.special", takes=[1, 2, 3], prefers=[1]),
    toy("hopper.general", takes=[1, 2, 3, 4], prefers=[1, 2]),
    toy("portable.general", prefers=range(6)),
)
BACKWARD_TOYS = (toy("hopper.back"), toy("portable.back"))


def chosen(problem, forced, impls=TOYS):
    registry = Registry(*impls, forward=None if impls is TOYS else Registry(*TOYS))
    selection = registry.select(problem, H100, forced)
    assert selection.config == -problem
    rejected = registry.rejected(problem, H100, forced, selection.impl)
    assert {*rejected, selection.impl.name} == {impl.name for impl in impls}
    return selection.impl.name


def test_the_first_preferred_pipeline_wins():
    assert [chosen(problem, None) for problem in (1, 2, 3)] == ["hopper.special", "hopper.general", "portable.general"]
    with pytest.raises(rapt.UnsupportedError, match=r"(?s)no pipeline can run this call.*general: dislikes 7"):
        chosen(7, None)


def test_a_forced_back_end_gets_its_best_and_never_fails_for_a_preference():
    assert [chosen(problem, "hopper") for problem in (1, 2, 3, 4)] == ["hopper.special", *["hopper.general"] * 3]
    with pytest.raises(rapt.UnsupportedError, match=r"special: refuses 5\n  hopper.general: refuses 5$"):
        chosen(5, "hopper")


def test_a_forced_name_gets_that_pipeline_or_its_reason():
    assert (chosen(3, "hopper.special"), chosen(1, "hopper.general")) == ("hopper.special", "hopper.general")
    with pytest.raises(rapt.UnsupportedError, match=r"sm90:\n  hopper.special: refuses 4$"):
        chosen(4, "hopper.special")
    assert chosen(1, "portable.general", BACKWARD_TOYS) == "portable.back"
    with pytest.raises(ValueError, match=r"'hopper.nonsense'.*hopper.back"):
        chosen(1, "hopper.nonsense", BACKWARD_TOYS)
    assert chosen(1, "hopper", BACKWARD_TOYS[1:]) == "portable.back"


def test_an_obstacle_s_reason_is_shown_as_it_is():
    registry, obstacles = Registry(*TOYS), {"hopper.special": Rule.refusal("broke at {x}")}
    impl = registry.choose(1, H100, None, obstacles)
    assert impl.name == "hopper.general"
    assert registry.rejected(1, H100, None, impl, obstacles)["hopper.special"] == "broke at {x}"


def test_an_implementation_refuses_a_feature_that_it_does_not_list():
    registry, capped = Registry(Impl("portable.new", None, [Feature.WINDOW])), COMMON_CALL._replace(softcap=5.0)
    assert registry.choose(COMMON_CALL, H100, None).name == "portable.new"
    with pytest.raises(rapt.UnsupportedError, match=r"portable\.new: takes no soft cap$"):
        registry.choose(capped, H100, None)


def explain(target, queries, keys, heads, dim=128, dtype=torch.bfloat16, **options):
    q, k = (torch.empty(1, rows, heads, dim, dtype=dtype, device="meta") for rows in (queries, keys))
    return rapt.explain(rapt.attention, q, k, k, target=target, **options)


@pytest.mark.parametrize("target", ["sm80", "sm90", "sm100", "gfx942", "gfx950"])
def test_whole_k_is_for_calls_whose_short_tiles_all_run_at_once(target):
    def pipeline(*shape, **options):
        return explain(target, *shape, pipeline="portable", **options).pipeline

    heads = TARGETS[target].processors // 2
    assert pipeline(128, 512, heads) == pipeline(100, 77, 3, dim=64) == "portable.whole_k"
    assert pipeline(129, 512, heads) == pipeline(128, 512, heads + 1) == "portable.forward"
    assert pipeline(1, 512, 8) == pipeline(128, 512, 8, dim=96) == "portable.forward"
    assert (pipeline(64, 1 << 17, 8), pipeline(128, 1 << 17, 8)) == ("portable.whole_k", "portable.forward")


def test_whole_k_can_be_forced_and_its_gradients_stay_in_its_back_end():
    report = explain("sm90", 8192, 8192, 32, pipeline="portable.whole_k")
    assert (report.pipeline, report.backward_pipeline) == ("portable.whole_k", "portable.backward")
    assert explain("sm80", 128, 128, 1, pipeline="portable.forward").pipeline == "portable.forward"
    with pytest.raises(rapt.UnsupportedError, match=r"portable.whole_k: takes fp16 and bf16, not torch.float32$"):
        explain("sm80", 128, 128, 1, dtype=torch.float32, pipeline="portable.whole_k")


def test_heads_too_wide_for_shared_memory_are_refused_with_a_reason():
    assert explain("sm86", 9, 9, 1, dim=512, dtype=torch.float32).pipeline == "portable.forward"
    with pytest.raises(rapt.UnsupportedError, match=r"more shared memory than sm86 has .* 576 in torch.float32"):
        explain("sm86", 9, 9, 1, dim=576, dtype=torch.float32)


def test_a_paged_step_takes_whole_k_only_when_told():
    call = calls.paged(calls.random_sequences([(100, 100)], "cpu"))
    assert rapt.explain(call.fn, **call.arguments, target="sm80").pipeline == "portable.forward"
    with pytest.raises(rapt.UnsupportedError, match="invariant"):
        rapt.explain(call.fn, **call.arguments, target="sm80", pipeline="portable.whole_k", invariant=True)


@pytest.mark.parametrize(
    ("dim", "store", "lengths", "options"),
    [
        (128, calls.dense, [(70, 300)], {"causal": True}),
        (64, calls.varlen, [(65, 129), (0, 3), (9, 0), (3, 260)], {"window": (140, 2)}),
        (256, calls.paged, [(40, 131)], {"softcap": 30.0}),
    ],
)
def test_whole_k_is_right_on_ragged_lengths(kernel_device, dim, store, lengths, options):
    call = store(calls.random_sequences(lengths, kernel_device, Geometry(2, 1, dim)))
    with dirty_allocations():
        results = call.fn(**call.arguments, **options, pipeline="portable.whole_k", return_lse=True)
    assert_right(call, *results, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("pipeline", ["portable.whole_k", "portable.forward"])
def test_both_portable_pipelines_take_an_underfilled_call(pipeline):
    call = calls.dense(calls.random_sequences([(777, 1901)], "cuda", Geometry(4, 4, 128, dtype=torch.bfloat16)))
    assert_right(call, *call.fn(**call.arguments, causal=True, pipeline=pipeline, return_lse=True), causal=True)


@pytest.fixture
def newest_triton(monkeypatch):
    monkeypatch.setattr(releases, "triton_release", lambda: "3.9.0")


@pytest.mark.parametrize("target", ["sm86", "sm100", "gfx942", "gfx1250"])
@pytest.mark.parametrize("name", ["portable.forward", "portable.whole_k"])
def test_every_tile_on_offer_obeys_its_architecture(newest_triton, target, name):
    hardware, count = TARGETS[target], 0
    for variant in variants([hardware], name):
        if variant.point.dtype != "fp16":
            tiles = variant.impl.tiles.choices(variant.problem, hardware)
            # The bound is loose for the smallest tile, which the compilation tests try at its widest.
            larger = [tile for tile in tiles if tile[:2] != (16, 16) or tile.lookahead > 1]
            assert all(portable.fits(variant.problem, hardware, tile) for tile in larger), variant.name
            count += len(tiles) - 1
    assert count > 100


@pytest.mark.parametrize(
    "pipeline", [pipeline for pipeline in registries.FORWARD.impls if pipeline.tiles], ids=lambda own: own.name
)
def test_the_first_tile_on_offer_is_the_default(pipeline):
    for variant in list(variants([H100], pipeline.name))[::7]:
        first = pipeline.tiles.choices(variant.problem, H100)[0]
        assert pipeline.tiles.configure(variant.problem, H100, first) == pipeline.configure(variant.problem, H100)


def test_gfx1250_needs_a_triton_that_compiles_for_it(monkeypatch):
    call = calls.paged(calls.random_sequences([(3, 20)], "cpu"))
    metadata = {name: value for name, value in call.arguments.items() if name != "q"}
    new = torch.zeros(3, 2, 64, dtype=torch.float16)
    monkeypatch.setattr(releases, "triton_release", lambda: "3.6.0")
    with pytest.raises(rapt.UnsupportedError, match="newer Triton"):
        rapt.explain(call.fn, **call.arguments, target="gfx1250")
    with pytest.raises(rapt.UnsupportedError, match="newer Triton"):
        rapt.explain(rapt.append_kv, new, new, **metadata, target="gfx1250")
    monkeypatch.setattr(releases, "triton_release", lambda: "3.10.0")
    assert rapt.explain(call.fn, **call.arguments, target="gfx1250").pipeline == "portable.forward"


def test_the_docs_have_the_catalog_s_support_table(newest_triton):
    rows = [(f"`{name}`", *rest) for name, *rest in support_rows(TARGETS.values()) if not name.startswith("torch.")]
    page = (Path(__file__).parents[2] / "docs" / "pipelines.md").read_text(encoding="utf-8")
    for names, cells in (SUPPORT_HEADER, rows), (CONDITIONS_HEADER, hopper_conditions()):
        header = "| " + " | ".join(map(str.capitalize, names)) + " |\n" + "|---" * len(names) + "|\n"
        table = header + "".join(f"| {' | '.join(row)} |\n" for row in cells)
        assert f"\n{table}\n" in page, f"docs/pipelines.md needs this table:\n{table}"


def test_the_command_prints_one_target_s_support(capsys):
    assert run(["pipelines", "--target", "sm80"]) == 0
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "64, 128, 256" in rows["portable.whole_k"] and "fp32" in rows["portable.forward"]
    assert not any(name.startswith("hopper") for name in rows)
    assert run(["pipelines", "--target", "sm1"]) == 2
