"""`rapt.page_table_from_csr` turns FlashInfer's page lists into a table and lengths."""

import calls
import pytest
import torch
from checks import check

import rapt


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("max_pages", [None, 3, 8])
def test_table_and_lengths(torch_backend, dtype, max_pages):
    csr = ([0, 2, 2, 5, 6], [7, 3, 9, 1, 4, 8], [16, 0, 1, 5])
    tensors = (torch.tensor(values, dtype=dtype, device=torch_backend.device) for values in csr)
    table, kv_lens = rapt.page_table_from_csr(*tensors, page_size=16, max_pages=max_pages)
    assert kv_lens.tolist() == [32, 0, 33, 5]
    assert [row[:count] for row, count in zip(table.tolist(), (2, 0, 3, 1), strict=True)] == [
        [7, 3],
        [],
        [9, 1, 4],
        [8],
    ]
    assert max_pages in (None, table.shape[1])


def test_attention_over_the_result(torch_backend):
    device = torch_backend.device
    call = calls.paged(calls.random_sequences([(1, 40), (3, 16), (2, 7)], device))
    table = call.arguments["page_table"]
    csr = calls.ints([0, 3, 4, 5], device), table[table != 0], calls.ints([8, 16, 7], device)
    page_table, kv_lens = rapt.page_table_from_csr(*csr, page_size=16)
    check(torch_backend, call.replace(page_table=page_table, kv_lens=kv_lens), causal=True)


def test_requests_without_any_page():
    csr = (calls.ints(values, "cpu") for values in ([0, 0, 0], [], [0, 0]))
    table, kv_lens = rapt.page_table_from_csr(*csr, page_size=16, max_pages=2)
    assert (table.shape, kv_lens.tolist()) == ((2, 2), [0, 0])


def test_bad_arguments():
    indptr, indices, last_page_len = (calls.ints(values, "cpu") for values in ([0, 1, 2], [4, 5], [3, 3]))
    with pytest.raises(ValueError, match="last_page_len"):
        rapt.page_table_from_csr(indptr, indices, last_page_len[:1], page_size=16)
    for fault in ({"page_size": 0}, {"page_size": 2**62}, {"max_pages": 2**45}):
        with pytest.raises(ValueError, match=next(iter(fault))):
            rapt.page_table_from_csr(indptr, indices, last_page_len, **{"page_size": 16} | fault)
    with pytest.raises((ValueError, TypeError), match="indices"):
        rapt.page_table_from_csr(indptr, indices.float(), last_page_len, page_size=16)
