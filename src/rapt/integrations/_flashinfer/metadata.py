"""A step's requests: FlashInfer's compressed rows, checked on the host and turned into a page table."""

from typing import NamedTuple

import torch
from torch import Tensor

from rapt.ops.cache import page_table_from_csr
from rapt.problem.arithmetic import ceil_div, next_power_of_2
from rapt.problem.audit import audit_csr
from rapt.problem.errors import UnsupportedError
from rapt.problem.spec import MAX_ROWS
from rapt.problem.tensors import INDEX_DTYPES, check_lengths, check_shape, check_tensor, count_requests

_CPU = torch.device("cpu")
# A graph's table is as wide as this many entries allow, unless its caller knows better.
_GRAPH_TABLE_ENTRIES = 1 << 22


class Csr(NamedTuple):
    indptr: Tensor
    indices: Tensor
    last_page_len: Tensor
    qo_indptr: Tensor | None = None  # decode has none


class Requests(NamedTuple):
    page_table: Tensor
    kv_lens: Tensor
    q_offsets: Tensor | None

    def to(self, device: torch.device) -> "Requests":
        # An inference tensor has no version counter, so a plan over it would schedule anew in every run.
        with torch.inference_mode(False):
            return Requests._make(None if x is None else copy_to(device, x) for x in self)


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """Does not wait for the GPU, and yet the caller may overwrite `source` as soon as this returns."""
    if source.is_cpu and not target.is_cpu:
        staged = torch.empty(source.shape, dtype=target.dtype, device=_CPU, pin_memory=target.is_cuda)
        return target.copy_(staged.copy_(source), non_blocking=True)
    return target.copy_(source)


def copy_to(device: torch.device, source: Tensor) -> Tensor:
    return copy_into(torch.empty(source.shape, dtype=torch.int32, device=device), source)


class Checked(NamedTuple):
    requests: Requests  # each on the device that it came from
    pages: int  # of the longest request
    tokens: int  # up to the end of the last request's queries


def convert(csr: Csr, page_size: int, block_tables: Tensor | None, seq_lens: Tensor | None) -> Checked:
    """Reads all but the page numbers on the host, as FlashInfer does. The last two arguments replace the CSR's."""
    batch = count_requests("indptr", csr.indptr, None)
    entries = len(check_tensor("indices", csr.indices, INDEX_DTYPES, None, ("pages",)))
    indptr, last_page_len = csr.indptr.cpu(), check_tensor("last_page_len", csr.last_page_len, INDEX_DTYPES).cpu()
    check_lengths("last_page_len", last_page_len, batch, _CPU)
    audit_csr(indptr, last_page_len, entries, page_size, entries)
    counts = indptr.diff()
    pages = int(counts.max()) if batch else 0

    if block_tables is None:
        # Few widths keep the choice of pipeline cached from step to step.
        width = max(min(next_power_of_2(pages), MAX_ROWS // page_size), pages)
        rows = copy_to(csr.indices.device, indptr), csr.indices, copy_to(csr.indices.device, last_page_len)
        table, kv_lens = page_table_from_csr(*rows, page_size=page_size, max_pages=width)
    else:
        table = _signed("block_tables", block_tables, ("batch", "max_pages"))
        check_shape("block_tables", table, (batch, table.shape[1]), "a row for each request")
        kv_lens = ((counts - 1) * page_size + last_page_len).clamp(min=0)
    if seq_lens is not None:
        kv_lens = host_lengths("seq_lens", seq_lens, batch)
    if seq_lens is not None or block_tables is not None:
        room = counts * page_size if block_tables is None else table.shape[1] * page_size
        if bool(((kv_lens < 0) | (kv_lens > room)).any()):
            raise ValueError(f"the lengths are {kv_lens.tolist()}; seq_lens must be from 0 to what the pages hold")
        pages = ceil_div(int(kv_lens.max()), page_size) if batch else 0

    if csr.qo_indptr is None:
        return Checked(Requests(table, kv_lens, None), pages, batch)
    q_offsets = host_offsets("qo_indptr", csr.qo_indptr, batch)
    return Checked(Requests(table, kv_lens, q_offsets), pages, int(q_offsets[-1]))


def _signed(name: str, value: Tensor, axes: tuple[str, ...] | None = None) -> Tensor:
    tensor = check_tensor(name, value, (*INDEX_DTYPES, torch.uint32), None, axes)
    return tensor.view(torch.int32) if tensor.dtype == torch.uint32 else tensor


def host_lengths(name: str, value: Tensor, batch: int) -> Tensor:
    lengths = _signed(name, value).cpu().flatten()
    check_lengths(name, lengths, batch, _CPU)
    return lengths


def host_offsets(name: str, value: Tensor, batch: int | None = None) -> Tensor:
    batch = count_requests(name, value, None) if batch is None else batch
    offsets = check_tensor(name, value, INDEX_DTYPES).cpu()
    check_shape(name, offsets, (batch + 1,), "[batch + 1]")
    if offsets[0] < 0 or bool((offsets.diff() < 0).any()):
        raise ValueError(f"{name} is {offsets.tolist()}; it must not be negative or go backwards")
    return offsets


def check_no_gaps(name: str, lengths: Tensor | None, offsets_name: str, offsets: Tensor) -> None:
    if lengths is not None and not torch.equal(host_lengths(name, lengths, len(offsets) - 1), offsets.diff()):
        raise UnsupportedError(f"{name} differs from the steps of {offsets_name}; the tokens must have no gaps")


class GraphBuffers:
    """Metadata that stays at one address: the caller's buffers, and the table that the kernels read."""

    def __init__(
        self, buffers: dict[str, Tensor | None], device: torch.device, max_pages: int | None, max_tokens: int | None
    ) -> None:
        """`buffers` has the fields of `Csr`, in order, under the constructor's names."""
        for name, buffer in buffers.items():
            if buffer is None:
                raise ValueError(f"{name} is None; with use_cuda_graph=True it must be a tensor")
            check_tensor(name, buffer, INDEX_DTYPES, device, ("entries",))
        self._csr = Csr(*buffers.values())  # type: ignore[arg-type]
        self._batch = len(self._csr.last_page_len)
        for name, field, buffer in zip(buffers, Csr._fields, self._csr, strict=False):
            if buffer is not None and field.endswith("indptr"):
                check_shape(name, buffer, (self._batch + 1,), "one more than the last page lengths' buffer")
        self._device, self._max_pages = device, max_pages
        self._requests: Requests | None = None
        self._most_tokens = max_tokens

    def fill(self, csr: Csr, checked: Checked, page_size: int) -> Requests:
        """The first call fixes the table's width and, unless the constructor did, the most query tokens."""
        table, kv_lens, q_offsets = checked.requests
        if len(table) != self._batch:
            raise ValueError(f"the batch has {len(table)} requests; with use_cuda_graph it must have {self._batch}")
        if len(csr.indices) > len(self._csr.indices):
            raise ValueError(f"indices has {len(csr.indices)} entries; its buffer holds {len(self._csr.indices)}")
        fixed = self._allocate(checked.pages, page_size) if self._requests is None else self._requests
        most_tokens = checked.tokens if self._most_tokens is None else self._most_tokens
        if checked.tokens > most_tokens:
            raise ValueError(
                f"qo_indptr ends at {checked.tokens}; with use_cuda_graph it must not pass max_total_num_rows, or "
                f"without that the first plan's {most_tokens}"
            )
        if checked.pages > fixed.page_table.shape[1]:
            raise ValueError(
                f"a request has {checked.pages} pages, and the graph's table holds {fixed.page_table.shape[1]}; "
                "give the wrapper a max_pages that covers the longest request"
            )
        self._requests, self._most_tokens = fixed, most_tokens

        for buffer, given in zip(self._csr, csr, strict=True):
            if buffer is not None and given is not None:
                copy_into(buffer[: len(given)], given)
        copy_into(fixed.page_table[:, : checked.pages], table[:, : checked.pages])
        copy_into(fixed.kv_lens, kv_lens)
        if fixed.q_offsets is not None and q_offsets is not None:
            copy_into(fixed.q_offsets, q_offsets)
        return fixed

    def _allocate(self, pages: int, page_size: int) -> Requests:
        width = self._max_pages
        if width is None:
            roomy = min(len(self._csr.indices), _GRAPH_TABLE_ENTRIES // max(self._batch, 1), MAX_ROWS // page_size)
            width = max(roomy, pages)
        # Outside inference mode, so that `plan` can write them in either mode and they have version counters.
        with torch.inference_mode(False):
            table, kv_lens, q_offsets = (
                torch.zeros(shape, dtype=torch.int32, device=self._device)
                for shape in ((self._batch, width), (self._batch,), (self._batch + 1,))
            )
        return Requests(table, kv_lens, None if self._csr.qo_indptr is None else q_offsets)
