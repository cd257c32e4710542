"""The three public kernels. Each writes in place, reads nothing on the host and has no backward pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from rapt.dsv4.launch import pipeline_for
from rapt.kernels.portable.dsv4.config import TRANSLATE, UPDATE_STATES, WRITE_WINDOW, Pipelines
from rapt.ops.launch import on_device, overwritten
from rapt.ops.library import check_are_tensors, define, is_traced
from rapt.problem.audit import audit_wanted
from rapt.problem.dsv4.audit import audit_state_update, audit_translate, audit_window_write
from rapt.problem.dsv4.describe import describe_state_update, describe_translate, describe_window_write
from rapt.problem.options import check_pipeline_name
from rapt.problem.tensors import refuse_gradients


def csa_translate_pack(
    *,
    topk_local: Tensor,
    block_tables: Tensor,
    positions: Tensor,
    kv_indptr_csa: Tensor,
    batch_id_per_token: Tensor,
    skip_prefix_len_per_token: Tensor | None = None,
    kv_indices_csa: Tensor,
    swa_pages: int,
    csa_block_capacity: int,
    window_size: int = 0,
    pipeline: str | None = None,
) -> None:
    """Writes the pool row of each selected entry to the head of its token's slice of kv_indices_csa.

    Entry e becomes `swa_pages + block_tables[b, e // capacity] * capacity + e % capacity`. A negative entry or block
    becomes -1. The slice's tail, which holds the window's rows, is left as it is.

    Args:
        topk_local: [tokens, index_topk]: each token's entries. Those that its slice has no room for are not used.
        block_tables: [batch, max_blocks]. An entry past the table takes the last column.
        positions: [at least tokens].
        kv_indptr_csa: [at least tokens + 1]: the bounds of the slices.
        batch_id_per_token: [at least tokens]. A negative one marks padding, for which nothing is written.
        skip_prefix_len_per_token: [at least tokens]: the length of each slice's tail.
        kv_indices_csa: The flat output.
        swa_pages: The pool's first row of entries.
        csa_block_capacity: The entries of a block.
        window_size: If positive, the tail is min(position + 1, window_size) long, whatever the tensor says.
        pipeline: Forces "portable" or "torch".
    """
    tensors = {
        "topk_local": topk_local,
        "block_tables": block_tables,
        "positions": positions,
        "kv_indptr_csa": kv_indptr_csa,
        "batch_id_per_token": batch_id_per_token,
        "skip_prefix_len_per_token": skip_prefix_len_per_token,
        "kv_indices_csa": kv_indices_csa,
    }
    _call(_TRANSLATE, tensors, (swa_pages, csa_block_capacity, window_size), pipeline)


def swa_write(
    *,
    kv: Tensor,
    positions: Tensor,
    cu_seqlens_q: Tensor,
    state_slot_per_seq: Tensor,
    swa_kv: Tensor,
    cache_size: int,
    write_per_batch: int,
    pipeline: str | None = None,
) -> None:
    """Copies each sequence's last rows of kv to `swa_kv[slot, position % cache_size]`.

    A row is dropped if its position is negative or its slot is not in swa_kv.

    Args:
        kv: [tokens, dim], already normalised and rotated.
        positions: [at least tokens].
        cu_seqlens_q: [at least batch + 1]: where each sequence's tokens lie in kv.
        state_slot_per_seq: [batch].
        swa_kv: The rings, [slots, cache_size, dim], in kv's dtype.
        cache_size: The rows of a ring.
        write_per_batch: The most rows to copy of one sequence, from 1 to cache_size.
        pipeline: Forces "portable" or "torch".
    """
    tensors = {
        "kv": kv,
        "positions": positions,
        "cu_seqlens_q": cu_seqlens_q,
        "state_slot_per_seq": state_slot_per_seq,
        "swa_kv": swa_kv,
    }
    _call(_WRITE_WINDOW, tensors, (cache_size, write_per_batch), pipeline)


def update_compressor_states(
    *,
    kv: Tensor,
    score: Tensor,
    ape: Tensor,
    kv_state: Tensor,
    score_state: Tensor,
    write_plan: Tensor,
    state_slot_mapping: Tensor,
    ratio: int,
    overlap: bool,
    pipeline: str | None = None,
) -> None:
    """Stores each planned token's kv, and its score plus `ape[position % ratio]`, at `[slot, position % size]`.

    Args:
        kv: [tokens, width].
        score: [tokens, width], without the position bias.
        ape: The position bias, [ratio, width].
        kv_state: fp32 [slots, size, width]. The size is at least ratio, or twice that with overlap.
        score_state: Likewise.
        write_plan: [rows, 4], each (token, sequence, position, anything). A row with a negative position is skipped,
            and so is one whose token, sequence or slot is out of range. No two rows may have one destination.
        state_slot_mapping: [batch]: each sequence's slot.
        ratio: The tokens between entries.
        overlap: Whether an entry also pools the group of tokens before its own.
        pipeline: Forces "portable" or "torch".
    """
    tensors = {
        "kv": kv,
        "score": score,
        "ape": ape,
        "kv_state": kv_state,
        "score_state": score_state,
        "write_plan": write_plan,
        "state_slot_mapping": state_slot_mapping,
    }
    _call(_UPDATE_STATES, tensors, (ratio, overlap), pipeline)


class _Kernel(NamedTuple):
    pipelines: Pipelines
    describe: Callable[..., Any]
    audit: Callable[[Any], None]
    written: Callable[[Any], tuple[Tensor, ...]]
    needed: Callable[[Any], tuple[Tensor, ...]]  # there is nothing to do if one of these is empty, or of those
    operator: Any = None


def _call(kernel: _Kernel, tensors: dict[str, Any], numbers: tuple[int, ...], pipeline: str | None) -> None:
    check_pipeline_name(pipeline)
    if not is_traced(next(iter(tensors.values()))):
        _run(kernel, *tensors.values(), *numbers, pipeline)
        return
    check_are_tensors({}, tensors)
    refuse_gradients(tensors)
    kernel.operator(*tensors.values(), *numbers, pipeline)


def _run(kernel: _Kernel, *arguments: Any) -> None:
    call, device = kernel.describe(*arguments[:-1]), arguments[0].device
    chosen = pipeline_for(kernel.pipelines, device, arguments[-1])
    written = kernel.written(call)
    with on_device(device):
        if audit_wanted(device):
            kernel.audit(call)
        if all(tensor.numel() for tensor in (*kernel.needed(call), *written)):
            chosen.launch(call)
            for tensor in written:
                overwritten(tensor)


def _with_operator(kernel: _Kernel, name: str, parameters: str, *mutated: str) -> _Kernel:
    def run(*arguments: Any) -> None:
        _run(kernel, *arguments)

    def fake(*arguments: Any) -> None:
        kernel.describe(*arguments[:-1])

    return kernel._replace(operator=define(name, f"({parameters}, str? pipeline) -> ()", run, fake, *mutated))


_TRANSLATE = _with_operator(
    _Kernel(
        TRANSLATE, describe_translate, audit_translate, lambda call: (call.out,), lambda call: (call.picks, call.table)
    ),
    "csa_translate_pack",
    "Tensor topk_local, Tensor block_tables, Tensor positions, Tensor kv_indptr_csa, Tensor batch_id_per_token, "
    "Tensor? skip_prefix_len_per_token, Tensor(a!) kv_indices_csa, int swa_pages, int csa_block_capacity, "
    "int window_size",
    "kv_indices_csa",
)
_WRITE_WINDOW = _with_operator(
    _Kernel(
        WRITE_WINDOW,
        describe_window_write,
        audit_window_write,
        lambda call: (call.ring,),
        lambda call: (call.kv, call.slots),
    ),
    "swa_write",
    "Tensor kv, Tensor positions, Tensor cu_seqlens_q, Tensor state_slot_per_seq, Tensor(a!) swa_kv, int cache_size, "
    "int write_per_batch",
    "swa_kv",
)
_UPDATE_STATES = _with_operator(
    _Kernel(
        UPDATE_STATES,
        describe_state_update,
        audit_state_update,
        lambda call: (call.gates[0].kv_state, call.gates[0].score_state),
        lambda call: (call.gates[0].kv, call.plan, call.slots),
    ),
    "update_compressor_states",
    "Tensor kv, Tensor score, Tensor ape, Tensor(a!) kv_state, Tensor(b!) score_state, Tensor write_plan, "
    "Tensor state_slot_mapping, int ratio, bool overlap",
    "kv_state",
    "score_state",
)
