"""`torch.export` keeps every axis dynamic and unbounded, and the program still checks its inputs when it runs."""

import pytest
import torch
from checks import assert_same_bits
from torch.export import Dim, export
from traced_calls import CASES, Module

import rapt

strictness = pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])


@strictness
@pytest.mark.parametrize("name", CASES)
def test_unbounded_axes(name, strict):
    case = CASES[name]
    program = export(Module(case.fn), case.inputs(), dynamic_shapes=case.dynamic_shapes(), strict=strict)
    others = case.inputs(1)
    assert_same_bits(program.module()(*others), case.fn(*others))


@strictness
def test_options_that_follow_sizes(strict):
    def attend(x):
        return rapt.attention(x, x, x, window=(x.shape[1] // 2, 0), scale=x.shape[-1] ** -0.25)

    program = export(Module(attend), (torch.randn(2, 8, 2, 16),), dynamic_shapes=(({1: Dim("n")},),), strict=strict)
    x = torch.randn(2, 21, 2, 16)
    assert_same_bits(program.module()(x), attend(x))


@strictness
def test_a_length_that_depends_on_data(strict):
    def attend(q, keep):
        k = q[:, keep.nonzero()[:, 0]]
        return rapt.attention(q, k, k)

    q = torch.randn(2, 8, 2, 16)
    run = export(Module(attend), (q, torch.arange(8) < 5), strict=strict).module()
    for kept in (0, 1, 7):
        assert_same_bits(run(q, torch.arange(8) < kept), attend(q, torch.arange(8) < kept))


@strictness
def test_bounds_of_tables_and_work_lists_that_follow_sizes(strict):
    def schedule(q, cache, offsets, indices):
        sizes = {"num_heads": q.shape[1], "tile_size": 2, "num_buckets": 3}
        tiles = rapt.schedule.assign_tiles(offsets, offsets, max_tokens=q.shape[0], **sizes).tiles
        pages = {"page_size": cache.shape[1], "max_pages": cache.shape[0]}
        return tiles, *rapt.page_table_from_csr(offsets, indices, offsets.diff(), **pages)

    def inputs(tokens, pages):
        return torch.empty(tokens, 2), torch.empty(pages, 16), torch.tensor([0, 3, tokens]), torch.arange(tokens)

    tokens = {0: Dim("tokens")}
    dynamic = ((tokens, {0: Dim("pages")}, None, tokens),)
    run = export(Module(schedule), inputs(7, 5), dynamic_shapes=dynamic, strict=strict).module()
    assert_same_bits(run(*inputs(12, 10)), schedule(*inputs(12, 10)))


def test_limits_and_shapes_are_checked_when_the_program_runs():
    inputs = torch.randn(2, 8, 2, 16), torch.randn(2, 9, 2, 16)
    dynamic = ({0: Dim("batch")}, {0: Dim("kv_batch"), 1: Dim("keys")})
    run = export(Module(lambda q, k: rapt.attention(q, k, k)), inputs, dynamic_shapes=(dynamic,)).module()
    with pytest.raises(ValueError, match="k holds 1073741824 keys"):
        run(inputs[0], torch.zeros(2, 1, 2, 16).expand(-1, 2**30, -1, -1))
    with pytest.raises(ValueError, match="q has batch size 2 and k has 3"):
        run(inputs[0], torch.zeros(3, 9, 2, 16))


def test_a_bad_example_is_refused_at_export():
    inputs = torch.randn(2, 8, 3, 16), torch.randn(2, 9, 2, 16)
    with pytest.raises(ValueError, match="q has 3 heads and k has 2"):
        export(Module(lambda q, k: rapt.attention(q, k, k)), inputs, dynamic_shapes=(({1: Dim("n")}, None),))
