"""A described attention call, and the checks of heads and sizes that every kind of call shares."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.problem.functions.describe import captured, check_captured, with_functions
from rapt.problem.memory import VECTOR_BYTES, is_aligned, is_fake, is_leading_columns
from rapt.problem.options import Options, Scoring
from rapt.problem.spec import MAX_HEAD_DIM, MAX_ROWS, Lengths, Operands, Problem
from rapt.problem.tensors import FLOAT_DTYPES, check_out, check_shape, check_tensor, refuse_gradients, result_dtype

VARLEN = "thd"
AXES = {
    "bshd": ("batch", "tokens", "heads", "dim"),
    "bhsd": ("batch", "heads", "tokens", "dim"),
    "sbhd": ("tokens", "batch", "heads", "dim"),
    VARLEN: ("tokens", "heads", "dim"),
}


def batch_first(tensor: Tensor, layout: str) -> Tensor:
    """A view whose first three axes are [batch, tokens, heads]."""
    if layout == "bshd":
        return tensor
    if layout == VARLEN:
        return tensor.unsqueeze(0)
    return tensor.transpose(1, 2) if layout == "bhsd" else tensor.transpose(0, 1)


class AttentionCall(NamedTuple):
    """A valid dense, varlen or paged call."""

    problem: Problem
    layout: str  # the caller's, of q and of the results
    out_shape: tuple[int, ...]
    inputs: dict[str, Any]  # fields of `Operands`, less out, lse and lengths
    lengths: Lengths
    captured: dict[str, Tensor]  # what the functions read

    @property
    def device(self) -> torch.device:
        return self.inputs["q"].device

    def named_inputs(self) -> dict[str, Any]:
        return self.inputs | self.lengths._asdict() | self.captured

    def operands(self, out: Tensor, lse: Tensor | None, **others: Any) -> Operands:
        """`out` and `lse` are in the caller's layout."""
        lse = None if lse is None else batch_first(lse, self.layout)
        return Operands(out=batch_first(out, self.layout), lse=lse, lengths=self.lengths, **self.inputs, **others)


class Storage(NamedTuple):
    """The fields of `Problem` that follow from addresses and strides, not from shapes."""

    q_aligned: bool
    kv_aligned: bool
    v_in_k: bool


def describe_storage(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, q_rope: Tensor | None = None) -> Storage:
    if is_fake(q):
        return Storage(True, True, False)
    out_aligned = v.shape[-1] * q.itemsize % VECTOR_BYTES == 0 if out is None else is_aligned(out)
    return Storage(
        out_aligned and is_aligned(q) and (q_rope is None or is_aligned(q_rope)),
        k.numel() > 0 and is_aligned(k) and is_aligned(v),
        is_leading_columns(v, k),
    )


def finish_describing(
    layout: str, inputs: dict[str, Any], lengths: Lengths, options: Options, scoring: Scoring, **own: Any
) -> AttentionCall:
    """Adds what every addressing has to `own`, which are fields of `Problem`. q, k and v are valid and batch first."""
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    (*tokens, heads, _), (kv_heads, v_dim), dim = q.shape, v.shape[2:], k.shape[3]
    inputs["alibi_slopes"] = expand_slopes(options.alibi_slopes, own["batch"], heads, q.device)
    inputs["sinks"] = check_sinks(options.sinks, heads, q.device)
    sizes = dict(zip("bshd", (*tokens, heads, v_dim), strict=True), t=tokens[1])
    out_shape = tuple(sizes[axis] for axis in layout)
    check_captured(tensors := captured(options), q.device)
    check_results(options.out, out_shape, inputs | tensors, lengths)
    inputs.update(score_mod=options.score_mod, mask_mod=options.mask_mod, block_mask=options.block_mask)
    problem = Problem(
        dtype=result_dtype(q),
        kv_dtype=k.dtype,
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        v_dim=v_dim,
        q_rows=tokens[1],
        scale=scoring.scale_for(dim),
        window=scoring.window,
        softcap=scoring.softcap,
        dropout_p=scoring.dropout_p,
        ragged_q=lengths.q_offsets is not None or lengths.q_lens is not None,
        ragged_kv=lengths.kv_offsets is not None or lengths.kv_lens is not None,
        has_bias=options.bias is not None,
        has_mask=options.mask is not None,
        has_alibi=options.alibi_slopes is not None,
        invariant=options.invariant,
        **describe_storage(q, k, v, options.out, inputs.get("q_rope"))._asdict(),
        **own,
    )
    _check_row_limits(problem, "a row of page_table" if problem.page_size else "k")
    return AttentionCall(
        with_functions(problem, inputs.get("mask"), options), layout, out_shape, inputs, lengths, tensors
    )


def check_results(out: Tensor | None, out_shape: tuple[int, ...], inputs: dict[str, Any], lengths: Lengths) -> None:
    """Checks that the caller's `out` can hold the result."""
    if out is not None:
        refuse_gradients({"out": check_out(out, inputs["q"], out_shape, inputs | lengths._asdict())})


def check_keys_and_values(k_name: str, k: Tensor, v_name: str, v: Tensor) -> None:
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(
            f"{v_name} has shape {list(v.shape)} and {k_name} has {list(k.shape)}; "
            "they must agree in every axis but the last"
        )
    for name, dim in ((k_name, k.shape[-1]), (v_name, v.shape[-1])):
        if not 1 <= dim <= MAX_HEAD_DIM:
            raise ValueError(f"{name} has head dim {dim}; those of q, keys and values must be from 1 to {MAX_HEAD_DIM}")


def check_heads(q: Tensor, k_name: str, k: Tensor, rope_dim: int = 0) -> None:
    """Both end in [heads, dim]."""
    heads, dim = q.shape[-2], q.shape[-1] + rope_dim
    kv_heads, k_dim = k.shape[-2], k.shape[-1]
    if dim != k_dim:
        subject = "q and q_rope together have" if rope_dim else "q has"
        raise ValueError(f"{subject} head dim {dim} and {k_name} has {k_dim}; they must be equal")
    if heads == 0 or kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"q has {heads} heads and {k_name} has {kv_heads}; "
            "the query heads must be a positive multiple of the KV heads"
        )


def _check_row_limits(problem: Problem, keys_name: str) -> None:
    if problem.q_rows * problem.group > MAX_ROWS:
        raise ValueError(
            f"q has {problem.q_rows} tokens and {problem.group} heads for each KV head; "
            f"their product must be at most {MAX_ROWS}"
        )
    if problem.batch * problem.heads > MAX_ROWS:
        raise ValueError(
            f"q has {problem.heads} heads in a batch of {problem.batch}; their product must be at most {MAX_ROWS}"
        )
    if problem.kv_rows > MAX_ROWS:
        raise ValueError(f"{keys_name} holds {problem.kv_rows} keys; it must hold at most {MAX_ROWS}")


def expand_slopes(value: Tensor | None, batch: int, heads: int, device: torch.device) -> Tensor | None:
    if value is None:
        return None
    slopes = check_tensor("alibi_slopes", value, FLOAT_DTYPES, device)
    if slopes.shape not in ((heads,), (1, heads), (batch, heads)):
        raise ValueError(
            f"alibi_slopes has shape {list(slopes.shape)}; "
            f"it must be [{heads}] or [{batch}, {heads}]: [heads] or [batch, heads]"
        )
    return slopes.expand(batch, heads)


def check_sinks(sinks: Tensor | None, heads: int, device: torch.device) -> Tensor | None:
    if sinks is not None:
        check_shape("sinks", check_tensor("sinks", sinks, FLOAT_DTYPES, device), (heads,), "one logit a query head")
    return sinks


def check_seed(call: AttentionCall, seed: Tensor | None) -> None:
    if call.problem.dropout_p == 0:
        if seed is not None:
            raise ValueError("dropout_seed was given, but dropout_p is 0; it must be None")
        return
    words = check_tensor("dropout_seed", seed, (torch.int32,), call.device)
    if words.shape != (4,) or not words.is_contiguous():
        raise ValueError(f"dropout_seed has shape {list(words.shape)}; it must be [4], and contiguous")
