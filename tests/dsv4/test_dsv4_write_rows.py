"""`write_rows` against a packer that shares no code with it, byte for byte."""

import bounds
import pytest
import torch
from fp8_pools import BYTE, DIMS, ROW_BYTES, pack, quantise
from offline import absent_gpu

import rapt
from rapt.dsv4 import write_rows

each_format = pytest.mark.parametrize("kv_format", DIMS)


def hard_rows(dim, dtype):
    """Magnitudes from below the least scale up, the edges between two scales, and every tie of e4m3."""
    rows = torch.randn(12, dim) * torch.logspace(-7, 4, 12)[:, None]
    rows[1] = 0
    rows[6, ::64], rows[7, ::64] = 448.0, -450.0
    codes = torch.arange(127, dtype=BYTE).view(torch.float8_e4m3fn).float()
    rows[4, :126] = (codes[1:] + codes[:-1]) / 2
    rows[4, [0, 127]] = 448.0
    return rows.to(dtype)


@each_format
@pytest.mark.parametrize(
    ("dtype", "page_size", "padding"), [(torch.bfloat16, 8, 48), (torch.float32, 3, 4), (torch.float16, 1, 0)]
)
def test_only_the_named_rows_get_the_format_s_bytes(general_backend, kv_format, dtype, page_size, padding):
    rows, slots = hard_rows(DIMS[kv_format], dtype), torch.randperm(24)[:12]
    slots[[0, 9]] = torch.tensor([-1, 24 + 2**32])
    kept = (slots >= 0) & (slots < 24)
    placed = torch.ones(24, rows.shape[1], dtype=dtype).index_copy(0, slots[kept], rows[kept])
    expected = pack(*quantise(placed, kv_format), kv_format, page_size, 0, ~torch.isin(torch.arange(24), slots))

    device, page_bytes = general_backend.device, page_size * ROW_BYTES[kv_format]
    memory = torch.full((24 // page_size, page_bytes + padding), 255, dtype=BYTE, device=device)
    kv = memory[:, :page_bytes].unflatten(1, (page_size, -1))
    with bounds.enforced():
        write_rows(rows.to(device).T.contiguous().T, kv, slots.to(device), kv_format=kv_format)
    assert kv.cpu().equal(expected)
    assert (memory[:, page_bytes:] == 255).all()


@each_format
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_is_stored_as_nan_and_spares_its_group(general_backend, kv_format, bad):
    rows = torch.ones(2, DIMS[kv_format], device=general_backend.device)
    rows[1, 3] = bad
    kv = rows.new_zeros((2, 1, ROW_BYTES[kv_format]), dtype=BYTE)
    write_rows(rows, kv, torch.arange(2, device=kv.device), kv_format=kv_format)
    assert (kv[0] != kv[1]).nonzero().tolist() == [[0, 3]] and kv[1, 0, 3] & 0x7F == 0x7F


@each_format
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_largest_finite_values_read_back_finite(general_backend, kv_format, dtype):
    rows = torch.full((1, DIMS[kv_format]), torch.finfo(dtype).max, dtype=dtype, device=general_backend.device)
    rows[:, ::2] *= -1
    kv, slots = rows.new_zeros((1, 1, ROW_BYTES[kv_format]), dtype=BYTE), rows.new_zeros(1, dtype=torch.int32)
    write_rows(rows, kv, slots, kv_format=kv_format)
    q = torch.zeros_like(rows)[None]
    ratio = rapt.sparse_attention(q, kv, slots[None], kv_format=kv_format, pipeline="torch")[0].double() / rows
    assert (ratio[:, :-64] - 1).abs().max() <= 2**-4 and (ratio[:, -64:] - 1).abs().max() <= 2**-8


ROWS, POOL, SLOTS = torch.ones(3, 512), torch.zeros(2, 4, 584, dtype=BYTE), torch.tensor([7, -1, 0])
VALID = {"rows": ROWS, "kv": POOL, "slots": SLOTS, "kv_format": "dsv4"}


def test_a_compiled_write_is_seen_by_the_attention_after_it():
    def write_and_read(rows, kv):
        write_rows(rows, kv, SLOTS, kv_format="dsv4")
        return rapt.sparse_attention(rows[:, None], kv, SLOTS[:, None], kv_format="dsv4")

    out = torch.compile(write_and_read, fullgraph=True, backend="aot_eager")(3 * ROWS, POOL.clone())
    assert out[:, 0].equal(ROWS * torch.tensor([3, 0, 3])[:, None])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kv_format": "v4"}, ValueError, "kv_format is 'v4'"),
        ({"kv_format": "dsv32"}, ValueError, r"rows has shape \[3, 512\]; it must be \[3, 576\]"),
        ({"rows": ROWS.double()}, TypeError, "rows has dtype"),
        ({"rows": ROWS.clone().requires_grad_()}, rapt.UnsupportedError, "rows requires grad"),
        ({"kv": POOL[:, ::2]}, ValueError, "each page must be contiguous"),
        ({"kv": POOL.view(torch.float8_e4m3fn)}, TypeError, "it must be torch.uint8"),
        ({"slots": SLOTS[:2]}, ValueError, "slots has shape"),
        ({"slots": SLOTS + 1}, ValueError, r"slots\[0\] is 8; it must be below 8"),
    ],
)
def test_refusals(changes, error, message, monkeypatch):
    monkeypatch.setenv("RAPT_CHECK", "1")
    with pytest.raises(error, match=message):
        write_rows(**VALID | changes)
    assert not POOL.any()


@pytest.mark.offline
@each_format
@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_the_kernel_compiles_once_for_any_step(target, kv_format):
    kv = torch.empty(9, 64, ROW_BYTES[kv_format], dtype=BYTE)
    with absent_gpu(target) as launches:
        for tokens, pages in ((2, 9), (16, 2), (33, 4)):
            rows = torch.empty(tokens, DIMS[kv_format], dtype=torch.bfloat16)
            write_rows(rows, kv[:pages], torch.arange(tokens), kv_format=kv_format)
    assert len(launches) == 3 and len({launch.kernel.hash for launch in launches}) == 1
