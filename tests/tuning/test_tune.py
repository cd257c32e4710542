"""Tuning tables, and the search that writes them."""

import json
import os
from types import SimpleNamespace

import pytest
import torch
from replays import forget_replays

import rapt
from rapt.bench.cases import dense, paged
from rapt.bench.inputs import make_inputs
from rapt.cli.app import run
from rapt.dispatch import registry, tables
from rapt.dispatch.impl import Selection
from rapt.dispatch.tables import Form, Table, read_table
from rapt.kernels.portable.forward.config import Tile
from rapt.ops import registries
from rapt.problem.hardware import TARGETS
from rapt.tuning.search import Outcome, Search, winners
from rapt.tuning.variants import variants

A100 = TARGETS["sm80"]
PINNED = Tile(64, 32, 3, 4)


def problem_of(shape, **options):
    return make_inputs(shape, "meta").attention_call(**options).problem


PREFILL = problem_of(paged([(100, 300)]))
KEY = "portable.forward", Form.of(PREFILL)


@pytest.fixture
def use(monkeypatch):
    """Makes the library read these tables, as a new process would."""

    def forget():
        registry.tuned_tiles.cache_clear()
        forget_replays()

    def use(*paths):
        monkeypatch.setenv("RAPT_TUNING", os.pathsep.join(map(str, paths)))
        forget()

    yield use
    forget()


def table(path, tile=PINNED, arch="sm80"):
    path.write_text(Table(arch, {KEY: tile._asdict()}, {}).to_text())
    return path


def block(problem, hardware=A100):
    return registries.FORWARD.select(problem, hardware).config.tiling[:2]


def test_an_entry_serves_every_step_of_its_form_and_no_other_call(use, tmp_path):
    others = [(problem_of(paged([(1, 300)])), A100), (PREFILL._replace(softcap=9.0), A100), (PREFILL, TARGETS["sm86"])]
    others.append((PREFILL._replace(invariant=True), A100))
    before = [block(*other) for other in others]
    use(table(tmp_path / "t.json"))
    for requests in ([(100, 300)], [(2, 2)], [(1, 9000)] * 200 + [(4000, 4000)]):
        assert block(problem_of(paged(requests))) == PINNED[:2]
    assert [block(*other) for other in others] == before and PINNED[:2] not in before


@pytest.mark.parametrize("pipeline", [own for own in registries.FORWARD.impls if own.tiles], ids=lambda own: own.name)
def test_the_tiles_on_offer_follow_from_the_form_alone(pipeline):
    """An entry is checked on an example of its form, and then used for all."""
    hardware = TARGETS["sm90"]
    for variant in variants([hardware], pipeline.name):
        if variant.point.dtype == "bf16" and variant.problem.is_tunable:
            form = Form.of(variant.problem)
            assert form.is_possible and Form.of(form.example()) == form
            offered = (pipeline.tiles.choices(problem, hardware) for problem in (variant.problem, form.example()))
            assert next(offered) == next(offered), variant.name


@pytest.mark.parametrize("feature", ["has_score_mod", "has_mask_mod", "has_block_mask"])
def test_a_call_with_a_function_takes_no_table(use, tmp_path, feature):
    use(table(tmp_path / "a.json"))
    assert block(PREFILL) == PINNED[:2] != block(PREFILL._replace(**{feature: True}))


def test_the_user_s_first_table_outranks_later_and_shipped_ones(use, tmp_path, monkeypatch):
    (tmp_path / "shipped").mkdir()
    monkeypatch.setattr(tables, "SHIPPED", table(tmp_path / "shipped" / "sm80.json", Tile(64, 64, 1, 4)).parent)
    use()
    assert block(PREFILL) == (64, 64)
    elsewhere, later = table(tmp_path / "a.json", arch="sm90"), table(tmp_path / "c.json", Tile(128, 32, 1, 8))
    use(elsewhere, table(tmp_path / "b.json"), later)
    assert block(PREFILL) == PINNED[:2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_may_have_been_through_a_windows_editor(use, tmp_path, encoding):
    path = table(tmp_path / "t.json")
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    use(path)
    assert block(PREFILL) == PINNED[:2]


def entry(**changes):
    return lambda stored: stored | {"entries": [stored["entries"][0] | changes]}


DAMAGE = {
    "not JSON": lambda stored: json.dumps(stored)[:-20].encode(),
    "not JSON.*decode": lambda stored: b"\x89PNG\xff\xfe\xfd",
    "some other file": lambda stored: {"format_version": 1, "results": []},
    "other file": lambda stored: [stored],
    "format_version is 2": lambda stored: stored | {"format_version": 2},
    "needs 'entries' of type list": lambda stored: stored | {"entries": None},
    "entry 1 is not an object": lambda stored: stored | {"entries": [3]},
    "entry 2 has the pipeline and form of an earlier": lambda stored: stored | {"entries": stored["entries"] * 2},
    "'torch.forward', which is none of": entry(pipeline="torch.forward"),
    "hopper.forward, which needs an H100": entry(pipeline="hopper.forward"),
    "needs 'dim' of type int": entry(form=KEY[1]._replace(dim="128")._asdict()),
    "describes no call": entry(form=KEY[1]._replace(group=0)._asdict()),
    "unknown field 'batch'": entry(form=KEY[1]._asdict() | {"batch": 4}),
    "needs 'rows' of type int": entry(tile=PINNED._asdict() | {"rows": 64.0}),
    "'keys': 128.*does not offer": entry(tile=Tile(128, 128, 3, 8)._asdict()),  # it would not fit
    "'rows': 48.*does not offer": entry(tile=PINNED._replace(rows=48)._asdict()),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_table_is_an_error_that_names_it(use, tmp_path, cause):
    path = table(tmp_path / "t.json")
    damaged = DAMAGE[cause](json.loads(path.read_text()))
    path.write_bytes(damaged if isinstance(damaged, bytes) else json.dumps(damaged).encode())
    use(path)
    q = torch.empty(1, 9, 2, 64, device="meta")
    with pytest.raises(ValueError, match=f"t.json cannot be used: .*{cause}"):
        rapt.explain(rapt.attention, q, q, q, target="sm80")


def test_a_missing_table_or_another_gpu_s_is_an_error(use, tmp_path):
    use(tmp_path / "none.json")
    with pytest.raises(ValueError, match=r"none.json cannot be read: No such file"):
        block(PREFILL)
    use(table(tmp_path / "t.json"))
    with pytest.raises(ValueError, match=r"no table for this GPU, which is sm89: .*t.json is for sm80"):
        block(PREFILL, TARGETS["sm89"]._replace(index=0))


def test_doctor_lists_tables(use, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    use(table(tmp_path / "good.json"), table(tmp_path / "bad.json", Tile(128, 128, 3, 8)))
    assert run(["doctor"]) == 1
    report = capsys.readouterr().out
    assert "good.json: for sm80, not for this device" in report and "bad.json cannot be used" in report


def test_the_winner_is_right_on_every_shape_and_clearly_faster_over_all():
    def best(*shapes):
        outcomes = [dict(zip(("default", "a", "b"), map(Outcome, times), strict=True)) for times in shapes]
        return winners([Search(None, KEY, own) for own in outcomes]).get(KEY)

    assert best([100, 99, 120]) == "default"
    assert best([10, 5, 8], [1000, 1100, 700]) == "a"
    assert best([10, 1, 8], [10, None, 8]) == "b"
    assert best([None] * 3) is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "--kv-lens"),
        ("--kv-lens 1k", "needs a GPU"),
        ("--kv-lens 1k --output no/folder/t.json", "does not exist"),
        ("--kv-lens 1k --fp8-cache", "for paged calls"),
    ],
)
def test_bad_input(arguments, cause, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run(["tune", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err


SMALL = "tune --kv-lens 70 --q-lens 5 --heads 1 --dim 256 --dtype fp16 --causal --pipeline portable.whole_k".split()


@pytest.fixture
def interpreted(monkeypatch):
    """The command on the CPU, with a clock by which more lookahead and fewer keys are faster."""

    def timer(calls):
        tiles = {name: eval(name, {"Tile": Tile}) for name in calls}
        return {name: tile.keys + tile.warps + 100 / (1 + tile.lookahead) for name, tile in tiles.items()}

    monkeypatch.setattr("rapt.cli.tune._gpu", lambda: torch.device("cpu"))
    monkeypatch.setattr("rapt.tuning.search.time_calls", timer)


@pytest.mark.interpreter
def test_tune_keeps_the_fastest_tile_that_is_right(interpreted, use, tmp_path, monkeypatch, capsys):
    launch, launched = Selection.launch, []

    def faulty(selection, scratch, operands):
        tiling, tuning, *_ = selection.config
        launched.append((tiling.keys, tuning.stages, tuning.warps))
        if launched[-1] == (32, 4, 8):
            raise RuntimeError("out of resources")
        if launched[-1] != (32, 4, 4):  # the fastest by the clock writes nothing
            launch(selection, scratch, operands)

    monkeypatch.setattr(Selection, "launch", faulty)
    path = table(tmp_path / "t.json", arch="interpreter")
    assert run([*SMALL, "--output", str(path)]) == 1
    report = capsys.readouterr().out
    assert "not finite" in report and "out of resources" in report and "takes 1.66 times as long" in report
    assert read_table(path).entries[KEY] == PINNED._asdict()

    use(path)
    q, k = (torch.ones(3, rows, 2, 256, dtype=torch.float16) for rows in (2, 9))
    assert rapt.attention(q, k, k.clone(), causal=True, pipeline="portable.whole_k").allclose(q)
    assert launched[-1] == (32, 3, 4)


@pytest.mark.interpreter
def test_tune_refuses_before_it_searches(interpreted, tmp_path, capsys):
    notes = tmp_path / "notes.json"
    notes.write_text("{}")
    for arguments, cause in (
        (["--output", str(notes)], "some other file"),
        (["--output", str(table(tmp_path / "t.json"))], "is for sm80"),
        (["--pipeline", "torch"], "no tiles to tune"),
        (["--kv-lens", "3"], "must see a key"),
    ):
        assert run(SMALL + arguments) == 2
        assert (printed := capsys.readouterr()).out == "" and cause in printed.err
    assert notes.read_text() == "{}"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("pipeline", "share", "shares"),
    [
        *(("portable.whole_k", share, 4) for share in range(4)),
        pytest.param("hopper.forward", 0, 1, marks=pytest.mark.hopper),
    ],
)
def test_tune_on_a_gpu(pipeline, share, shares, use, tmp_path, monkeypatch):
    """Each tile is a compilation, so the cases share them out."""

    def with_a_share_of_the_tiles(*arguments):
        impl = registries.FORWARD.choose(*arguments)
        return impl._replace(tiles=impl.tiles._replace(choices=lambda *call: impl.tiles.choices(*call)[share::shares]))

    fewer = SimpleNamespace(FORWARD=SimpleNamespace(choose=with_a_share_of_the_tiles))
    monkeypatch.setattr("rapt.tuning.search.registries", fewer)
    path = tmp_path / "t.json"
    assert run(["tune", "--kv-lens", "2k", "--heads", "4", "--pipeline", pipeline, "--output", str(path)]) == 0
    assert list(read_table(path).entries) == [(pipeline, Form.of(problem_of(dense(1, 2048, 4))))]
    use(path)
    q = torch.ones(1, 99, 4, 128, dtype=torch.bfloat16, device="cuda")
    assert rapt.attention(q, q, q.clone(), pipeline=pipeline).allclose(q, rtol=0.01)
