"""The three public DeepSeek-V4 kernels. Every back end gives the bits of a plain loop over the contract."""

import pytest
import torch
from checks import Guarded, assert_same_bits

import rapt
from rapt import dsv4
from rapt.kernels.portable.dsv4.config import translate_tile
from rapt.problem.dsv4.describe import describe_state_update, describe_translate, describe_window_write

HUGE = 2**31 - 1


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def translation(**changes):
    """Tokens with all of top-k, fewer, none, a sentinel among the picks, and a padding token that has a slice."""
    topk, window, capacity = 70, 6, 4
    positions, counts = [900, 11, 2, 500, 40], [70, 3, 0, 65, 5]
    picks = torch.randint(0, 100, (5, topk), dtype=torch.int32)
    picks[1, 3:], picks[3, 7] = HUGE, -1
    lengths = ints([0] + [count + min(p + 1, window) for p, count in zip(positions, counts, strict=True)])
    return {
        "topk_local": picks,
        "block_tables": torch.randperm(75).int().view(3, 25),
        "positions": ints([*positions, 7]),
        "kv_indptr_csa": lengths.cumsum(0).int(),
        "batch_id_per_token": ints([2, 0, 1, 1, -1, 0]),
        "skip_prefix_len_per_token": None,
        "kv_indices_csa": torch.full((int(lengths.sum()) + 3,), -7, dtype=torch.int32),
        "swa_pages": 1000,
        "csa_block_capacity": capacity,
        "window_size": window,
    } | changes


def translated(a):
    out, table, capacity = a["kv_indices_csa"].clone(), a["block_tables"].tolist(), a["csa_block_capacity"]
    edges = a["kv_indptr_csa"].clamp(0, len(out)).tolist()
    for token, picks in enumerate(a["topk_local"].tolist()):
        owner, window = int(a["batch_id_per_token"][token]), a["window_size"]
        skip = min(int(a["positions"][token]) + 1, window) if window else int(a["skip_prefix_len_per_token"][token])
        valid = edges[token + 1] - edges[token] - max(skip, 0) if 0 <= owner < len(table) else 0
        for i, entry in enumerate(picks[: max(valid, 0)]):
            block = -1 if entry < 0 else table[owner][min(entry // capacity, len(table[0]) - 1)]
            row = a["swa_pages"] + block * capacity + entry % capacity
            out[edges[token] + i] = row if block >= 0 and row <= HUGE else -1
    return {"kv_indices_csa": out}


def window_write(dtype=torch.bfloat16, dim=40, **changes):
    """A chunk longer than the ring, an empty sequence, a decode, a chunk that wraps, and tokens that none owns."""
    return {
        "kv": torch.randn(24, dim).to(dtype),
        "positions": ints([*range(3, 19), 1_000_000, 5, 6, 7, 8, 0, 0, 0]),
        "cu_seqlens_q": ints([0, 16, 16, 17, 21, 24]),
        "state_slot_per_seq": ints([3, 1, 0, 4]),
        "swa_kv": torch.randn(5, 7, dim).to(dtype),
        "cache_size": 7,
        "write_per_batch": 7,
    } | changes


def window_written(a):
    ring, edges = a["swa_kv"].clone(), a["cu_seqlens_q"].clamp(0, len(a["kv"])).tolist()
    for owner, slot in enumerate(a["state_slot_per_seq"].tolist()):
        for token in range(edges[owner], edges[owner + 1])[-a["write_per_batch"] :]:
            if 0 <= slot < len(ring) and (position := int(a["positions"][token])) >= 0:
                ring[slot, position % a["cache_size"]] = a["kv"][token]
    return {"swa_kv": ring}


def state_update(dtype=torch.bfloat16, ratio=4, overlap=True, width=24, **changes):
    kv, score = torch.randn(6, 2 * width).to(dtype).chunk(2, 1)
    size = ratio * (1 + overlap) + 3
    plan = [[0, 1, 0, 7], [-1] * 4, [1, 1, 1, 6], [4, 0, 1_000_003, 7], [2, 2, -1, 0], [3, 0, size - 1, 0], [-1] * 4]
    return {
        "kv": kv,
        "score": score,
        "ape": torch.randn(ratio, width),
        "kv_state": torch.randn(3, size, width),
        "score_state": torch.randn(3, size, width),
        "write_plan": ints(plan),
        "state_slot_mapping": ints([1, 0, 2]),
        "ratio": ratio,
        "overlap": overlap,
    } | changes


def states_updated(a):
    kv_state, score_state, slots = a["kv_state"].clone(), a["score_state"].clone(), a["state_slot_mapping"].tolist()
    for token, owner, position, _ in a["write_plan"].tolist():
        if position >= 0 and 0 <= token < len(a["kv"]) and 0 <= owner < len(slots) and 0 <= slots[owner] < 3:
            place = slots[owner], position % kv_state.shape[1]
            kv_state[place] = a["kv"][token].float()
            score_state[place] = a["score"][token].float() + a["ape"][position % a["ratio"]].float()
    return {"kv_state": kv_state, "score_state": score_state}


TRANSLATE = (dsv4.csa_translate_pack, translation, translated)
WINDOW = (dsv4.swa_write, window_write, window_written)
STATES = (dsv4.update_compressor_states, state_update, states_updated)
each_kernel = pytest.mark.parametrize("kernel", [TRANSLATE, WINDOW, STATES], ids=lambda kernel: kernel[0].__name__)


def check(device, kernel, arguments, place=lambda tensor: tensor, run=None):
    expected = kernel[2](arguments)
    tensors = {name: value.to(device) for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    guarded = {name: Guarded.copy_of(tensors[name]) for name in expected}
    given = {name: place(guarded[name].tensor if name in guarded else tensor) for name, tensor in tensors.items()}
    assert (run or kernel[0])(**arguments | given) is None
    for name, tensor in expected.items():
        assert_same_bits(given[name].cpu().to(tensor.dtype), tensor, name)
        assert guarded[name].is_intact()


@pytest.mark.parametrize(
    ("kernel", "changes"),
    [
        (TRANSLATE, {}),
        (TRANSLATE, {"window_size": 0, "skip_prefix_len_per_token": ints([6, 8, 0, 30, 0])}),
        (TRANSLATE, {"skip_prefix_len_per_token": ints([0] * 5), "csa_block_capacity": 3}),
        (WINDOW, {}),
        (WINDOW, {"dtype": torch.float32, "dim": 1030, "write_per_batch": 2}),
        (STATES, {}),
        (STATES, {"dtype": torch.float16, "ratio": 128, "overlap": False, "width": 1030}),
    ],
)
def test_contract(device, kernel, changes):
    arguments = kernel[1](**changes)
    assert all(not torch.equal(arguments[name], tensor) for name, tensor in kernel[2](arguments).items())
    check(device, kernel, arguments)


@each_kernel
def test_any_strides_and_int64(device, kernel):
    def spread(tensor):
        wide = tensor.long() if tensor.dtype == torch.int32 else tensor
        return torch.stack((wide, wide), -1)[..., 1]

    check(device, kernel, kernel[1](), spread)


@pytest.mark.parametrize(
    ("kernel", "changes"),
    [
        (TRANSLATE, {"batch_id_per_token": ints([-1] * 5)}),
        (TRANSLATE, {"topk_local": torch.zeros(0, 70, dtype=torch.int32), "kv_indptr_csa": ints([0])}),
        (WINDOW, {"cu_seqlens_q": ints([0] * 5)}),
        (WINDOW, {"state_slot_per_seq": ints([-1] * 4)}),
        (WINDOW, {"positions": ints([-1] * 24)}),
        (WINDOW, {"state_slot_per_seq": ints([])}),
        (STATES, {"write_plan": ints([[-1] * 4] * 3)}),
        (STATES, {"write_plan": ints([]).view(0, 4)}),
    ],
)
def test_padding_alone_changes_nothing(device, kernel, changes, monkeypatch):
    monkeypatch.setenv("RAPT_CHECK", "1")
    arguments = kernel[1](**changes)
    assert all(torch.equal(arguments[name], tensor) for name, tensor in kernel[2](arguments).items())
    check(device, kernel, arguments)


BAD_METADATA = [
    (TRANSLATE, {"batch_id_per_token": ints([3, HUGE, 1, 1, -HUGE])}, r"batch_id_per_token\[0\] is 3"),
    (TRANSLATE, {"kv_indptr_csa": ints([-50, 20, 20, 20, 150, HUGE])}, r"kv_indptr_csa\[0\] is -50"),
    (TRANSLATE, {"kv_indptr_csa": ints([0, 0, 0, 140, 900, 900])}, r"kv_indptr_csa\[4\] is 900"),
    (TRANSLATE, {"positions": ints([-9, HUGE, -1, -HUGE, 0])}, r"kv_indptr_csa\[0:2\] gives token 0 76 rows"),
    (TRANSLATE, {"block_tables": ints([[-1, HUGE] * 13] * 3)}, r"block_tables\[\d, \d+\] is -1"),
    (TRANSLATE, {"topk_local": ints([[HUGE, -HUGE] * 35] * 5)}, r"topk_local\[0, 0\] is 2147483647"),
    (WINDOW, {"state_slot_per_seq": ints([5, 1, HUGE, -2])}, r"state_slot_per_seq\[0\] is 5"),
    (WINDOW, {"cu_seqlens_q": ints([-9, 3, -HUGE, 2, -4])}, r"cu_seqlens_q\[0\] is -9"),
    (WINDOW, {"cu_seqlens_q": ints([0, 2, 2, 23, HUGE]), "write_per_batch": 1}, r"cu_seqlens_q\[4\] is 2147483647"),
    (STATES, {"write_plan": ints([[6, 0, 1, 0], [HUGE, 0, 2, 0], [0, 0, HUGE, 0]])}, r"write_plan\[0, 0\] is 6"),
    (STATES, {"write_plan": ints([[0, 3, 1, 0], [0, HUGE, 2, 0]])}, r"write_plan\[0, 1\] is 3"),
    (STATES, {"write_plan": ints([[-1, 0, 1, 0], [0, -1, 2, 0]])}, r"write_plan\[0\] is \[-1, 0, 1, 0\]"),
    (STATES, {"state_slot_mapping": ints([3, -1, HUGE])}, r"state_slot_mapping\[0\] is 3"),
]


@pytest.mark.parametrize(("kernel", "changes", "message"), BAD_METADATA)
def test_bad_metadata_stays_inside_the_tensors_and_can_be_found(device, kernel, changes, message, monkeypatch):
    check(device, kernel, kernel[1](**changes))
    monkeypatch.setenv("RAPT_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        check(device, kernel, kernel[1](**changes))


@each_kernel
def test_good_metadata_passes_the_check(kernel, monkeypatch):
    monkeypatch.setenv("RAPT_CHECK", "1")
    check("cpu", kernel, kernel[1]())


@pytest.mark.parametrize(
    ("tokens", "topk", "tile"),
    [(1, 1, 1), (1, 16, 16), (1, 512, 64), (128, 512, 64), (128, 1024, 64), (256, 2048, 256), (4096, 2048, 1024)],
)
def test_the_tile_rule(tokens, topk, tile):
    assert translate_tile(tokens, topk) == tile


def test_neither_the_tile_nor_run_time_strides_change_a_bit(kernel_device):
    from rapt.kernels.portable.dsv4.rings import update_states, write_window
    from rapt.kernels.portable.dsv4.translate import translate

    for tile in (16, 1024):
        check(kernel_device, TRANSLATE, translation(), run=lambda t=tile, **a: translate(describe_translate(**a), t))
    check(kernel_device, WINDOW, window_write(), run=lambda **a: write_window(describe_window_write(**a), False))
    check(kernel_device, STATES, state_update(), run=lambda **a: update_states(describe_state_update(**a), False))


@each_kernel
def test_a_traced_call_is_one_operator(kernel):
    check("cpu", kernel, kernel[1](), run=torch.compile(kernel[0], backend="aot_eager", fullgraph=True))


SHARED = torch.zeros(3, 11, 24)


@pytest.mark.parametrize(
    ("kernel", "changes", "error", "message"),
    [
        (TRANSLATE, {"window_size": 0}, ValueError, "skip_prefix_len_per_token is None and window_size is 0"),
        (TRANSLATE, {"positions": ints([0] * 4)}, ValueError, "positions has 4 entries; it must have at least 5"),
        (TRANSLATE, {"kv_indptr_csa": ints([0] * 5)}, ValueError, "kv_indptr_csa has 5 entries"),
        (TRANSLATE, {"batch_id_per_token": ints([0])}, ValueError, "batch_id_per_token has 1 entries"),
        (TRANSLATE, {"skip_prefix_len_per_token": ints([0])}, ValueError, "skip_prefix_len_per_token has 1"),
        (TRANSLATE, {"block_tables": ints([[], []])}, ValueError, "block_tables has shape"),
        (TRANSLATE, {"csa_block_capacity": 0}, ValueError, "csa_block_capacity is 0"),
        (TRANSLATE, {"swa_pages": 2**31}, ValueError, "swa_pages is 2147483648"),
        (TRANSLATE, {"kv_indices_csa": torch.zeros(200)}, TypeError, "kv_indices_csa has dtype"),
        (TRANSLATE, {"pipeline": "hopper"}, rapt.UnsupportedError, "pipeline is 'hopper'"),
        (WINDOW, {"write_per_batch": 0}, ValueError, "write_per_batch is 0"),
        (WINDOW, {"write_per_batch": 8}, ValueError, "write_per_batch is 8"),
        (WINDOW, {"cache_size": 8}, ValueError, r"swa_kv has shape \[5, 7, 40\]"),
        (WINDOW, {"cu_seqlens_q": ints([0] * 4)}, ValueError, "cu_seqlens_q has 4 entries"),
        (WINDOW, {"kv": torch.zeros(24, 40)}, TypeError, "swa_kv has dtype"),
        (WINDOW, {"positions": ints([0] * 24).to("meta")}, ValueError, "positions is on device meta"),
        (STATES, {"kv_state": SHARED[:, :7], "score_state": torch.zeros(3, 7, 24)}, ValueError, "rings of 7 rows"),
        (STATES, {"kv_state": SHARED, "score_state": SHARED}, ValueError, "score_state overlaps kv_state"),
        (STATES, {"kv_state": SHARED.half()}, TypeError, "kv_state has dtype"),
        (STATES, {"ape": torch.zeros(8, 24)}, ValueError, "ape has shape"),
        (STATES, {"ape": torch.zeros(4, 24, requires_grad=True)}, rapt.UnsupportedError, "ape requires grad"),
        (STATES, {"write_plan": ints([[0] * 3])}, ValueError, "write_plan has shape"),
        (STATES, {"overlap": 1}, TypeError, "overlap is 1"),
    ],
)
def test_bad_arguments(kernel, changes, error, message):
    with pytest.raises(error, match=message):
        kernel[0](**kernel[1](**changes))
