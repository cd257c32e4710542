"""Which keys a row sees: causality, windows, alignment, boolean masks and speculative trees."""

import math

import calls
import pytest
import torch
from checks import assert_right, assert_rows_are, check, run

import rapt


def sliding(backend):
    """Reaches to the left that put the window's edge on, beside and far from that of a block of keys."""
    return [0, 17, 64] if backend.interpreted else [0, 1, 17, 63, 64, 65, 127, 128, 129, 500, 5000]


def test_sliding_windows_dense(unpaged_backend):
    for pair in [(70, 150)] if unpaged_backend.interpreted else [(304, 304), (144, 704), (304, 144)]:
        call = calls.dense(calls.random_sequences([pair] * 2, unpaged_backend.device))
        for left in sliding(unpaged_backend):
            check(unpaged_backend, call, causal=True, window=(left, None))


def test_pages_left_of_every_window_are_never_read(backend):
    call = calls.paged(calls.ragged(backend) + calls.decodes(backend))
    for left in sliding(backend):
        check(backend, calls.without_old_pages(call, left), causal=True, window=(left, 0))


def test_two_sided_windows(unpaged_backend):
    call = calls.varlen(calls.ragged(unpaged_backend))
    for window in (
        [(5, 3), (0, 70)] if unpaged_backend.interpreted else [(5, 3), (0, 70), (127, 129), (200, 2), (2**40, 2**40)]
    ):
        check(unpaged_backend, call, window=window)


def test_windows_open_on_one_side(unpaged_backend):
    call = calls.varlen(calls.ragged(unpaged_backend))
    check(unpaged_backend, call, window=(-1, 7))
    check(unpaged_backend, call, window=(7, -1))


def test_top_left_alignment(unpaged_backend):
    check(unpaged_backend, calls.dense(calls.ragged(unpaged_backend), pad=0), causal=True, align="top_left")
    check(unpaged_backend, calls.paged(calls.ragged(unpaged_backend)), window=(20, 3), align="top_left")


def test_spellings_of_one_window(torch_backend):
    call = calls.dense(calls.random_sequences([(20, 33)], torch_backend.device))
    for options in (
        {"window": (-1, -1)},
        {"window": (None, None)},
        {"window": (None, 0)},
        {"window": (4, 9), "causal": True},
        {"window": (0, 0)},
        {"align": "top_left"},
    ):
        check(torch_backend, call, **options)


def test_a_window_holds_left_plus_one_keys(backend):
    call = calls.paged(calls.ramps([(1, 130), (5, 130), (130, 130)], backend.device))
    for left, mean in ((3, 127.5), (0, 129)):
        out, lse = run(backend, call, causal=True, window=(left, 0))
        last_rows = [0, 5, 135]
        assert_rows_are(out[last_rows], mean)
        assert_rows_are(lse[last_rows], math.log(left + 1))


def test_boolean_masks_broadcast(general_backend):
    call = calls.dense(calls.random_sequences([(48, 80)] * 3, general_backend.device))
    for shape in ((3, 4, 48, 80), (3, 1, 1, 80), (4, 48, 80), (48, 80)):
        check(general_backend, call, mask=torch.rand(shape, device=general_backend.device) < 0.6)


def test_boolean_mask_that_hides_whole_rows_and_blocks(general_backend):
    mask = torch.rand(2, 4, 48, 400, device=general_backend.device) < 0.6
    mask[:, :, 5] = False
    mask[:, 1] = False
    mask[0, :, :, :300] = False  # the running maximum stays -inf for several blocks
    mask[1, :, :, 1:] = False
    check(general_backend, calls.dense(calls.random_sequences([(48, 400)] * 2, general_backend.device)), mask=mask)


def random_trees(call, width):
    """Each new token sees itself and its ancestors. Columns past a request's own tokens hold True, and mean nothing."""
    mask = torch.ones(len(call.arguments["q"]), width, dtype=torch.bool)
    for start, (q, _, _) in zip(call.starts, call.sequences, strict=True):
        tree = mask[start : start + len(q), : len(q)].fill_(False)
        for token in range(len(q)):
            if token:
                tree[token] = tree[torch.randint(token, ())]
            tree[token, token] = True
    return mask.to(call.arguments["q"].device)


@pytest.mark.parametrize("width", [7, 64])
def test_tree_masks(backend, width):
    # New tokens that are the whole sequence, that straddle a block's edge, and that follow keys enough to be split.
    lengths = [(width, width), (1, 40), (width, 128 + width // 2), (0, 9), (5, 1300), (width - 1, 256)]
    call = calls.paged(calls.random_sequences(lengths, backend.device), tail=2)
    check(backend, call, causal=True, tree_mask=random_trees(call, width))


def test_tree_mask_need_not_be_causal(backend):
    call = calls.paged(calls.random_sequences([(7, 7), (6, 131), (7, 30)], backend.device))
    tree_mask = torch.rand(20, 7, device=backend.device) < 0.5
    tree_mask[[2, 9]] = False  # one of them then sees no key at all
    check(backend, call, tree_mask=tree_mask)


def test_tree_mask_wider_than_64(backend):
    call = calls.paged(calls.random_sequences([(100, 170), (3, 20)], backend.device))
    check(backend, call, causal=True, tree_mask=random_trees(call, 100))


def tree_positions(call, tree_mask):
    """A token's depth is the number of its ancestors."""
    positions = torch.zeros(len(tree_mask), dtype=torch.int64, device=tree_mask.device)
    for start, (q, k, _) in zip(call.starts, call.sequences, strict=True):
        rows = slice(start, start + len(q))
        positions[rows] = len(k) - len(q) + tree_mask[rows, : len(q)].sum(1) - 1
    return positions


@pytest.mark.parametrize("left", [1, 16, 600])
def test_a_trees_window_goes_by_position_and_reads_no_page_left_of_it(general_backend, left):
    lengths = [(40, 40), (1, 40), (40, 40 + 32 + left), (0, 9), (5, 1300)]
    call = calls.paged(calls.random_sequences(lengths, general_backend.device), tail=2)
    tree_mask = random_trees(call, 40)
    options = {"tree_mask": tree_mask, "tree_positions": tree_positions(call, tree_mask), "window": (left, 0)}
    check(general_backend, calls.without_old_pages(call, left), **options)


def test_a_trees_siblings_see_the_same_window(monkeypatch):
    monkeypatch.setenv("RAPT_CHECK", "1")
    values = torch.arange(7.0).view(1, 7, 1, 1)  # four old keys, a root and its two children
    tree_mask = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]], dtype=torch.bool)
    step = torch.zeros(3, 1, 1), values, values, torch.tensor([[0]]), torch.tensor([7])
    options = {"q_offsets": torch.tensor([0, 3]), "tree_mask": tree_mask, "tree_positions": torch.tensor([4, 5, 5])}
    means = torch.tensor([2 + 3 + 4, 3 + 4 + 5, 3 + 4 + 6]) / 3
    torch.testing.assert_close(rapt.paged_attention(*step, **options, window=(2, 0)).flatten(), means)
    plan = rapt.plan_paged(*step, **options, window=(2, 0))
    torch.testing.assert_close(plan.run(*step[:3]).flatten(), means)
    options["tree_positions"] -= 4  # depths
    with pytest.raises(ValueError, match=r"tree_positions\[0\] is 0; it must be from 4 to 6"):
        plan.refresh()


FLAGGED = [(70, 200), (70, 200), (1, 40), (0, 9), (5, 700), (9, 9)]


@pytest.mark.parametrize("window", [None, (30, 3)])
def test_causal_for_each_request(backend, window):
    call = calls.paged(calls.random_sequences(FLAGGED, backend.device), tail=2)
    flags = torch.tensor([1, 0, 0, 1, 1, 0], device=backend.device)
    check(backend, call, causal=flags.bool() if window else flags.int(), window=window)


def test_causal_for_each_request_with_a_tree_on_hopper(hopper):
    call = calls.paged(calls.random_sequences([(7, 7), (6, 131)], hopper.device))
    tree_mask = torch.rand(13, 7, device=hopper.device) < 0.7
    check(hopper, call, causal=torch.tensor([False, True], device=hopper.device), tree_mask=tree_mask)


@pytest.mark.parametrize("mask_mod", [None, lambda batch, head, query, key: (query - key) % 3 != 1])
def test_a_plan_follows_its_causal_flags(native_backend, mask_mod):
    call = calls.paged(calls.random_sequences(FLAGGED, native_backend.device))
    options = {"causal": torch.ones(6, dtype=torch.bool, device=native_backend.device), "mask_mod": mask_mod}
    plan = rapt.plan_paged(**call.arguments, **options, pipeline=native_backend.name)
    for flipped in (0, 5):
        options["causal"][flipped] = False
        plan.refresh()
        out, lse = plan.run(*(call.arguments[name] for name in ("q", "k_cache", "v_cache")), return_lse=True)
        assert_right(call, out, lse, **options)


def test_causal_flags_under_torch_compile():
    call = calls.paged(calls.random_sequences(FLAGGED, "cpu"))
    compiled = torch.compile(rapt.paged_attention, backend="aot_eager", fullgraph=True)
    for flags in torch.rand(2, 6) < 0.5:
        assert_right(call, compiled(**call.arguments, causal=flags), None, causal=flags)
