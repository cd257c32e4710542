"""Runs a call in the least forgiving surroundings that the API allows, and judges all that it wrote."""

import math
from contextlib import contextmanager

import oracle
import torch

import rapt

GUARD_BYTES = 1040  # leaves the buffer aligned to 16 bytes, as the API asks, and to no more
GUARD = 0xA5
NOT_FOR_THE_ORACLE = ("invariant", "out", "deterministic", "dropout_p", "block_mask")


class Guarded:
    """A tensor of 0xFF bytes, which is NaN in every float type and -1 in every integer, between two guard zones."""

    def __init__(self, shape, dtype, device):
        size = math.prod(shape) * dtype.itemsize
        self._bytes = torch.full((size + 2 * GUARD_BYTES,), GUARD, dtype=torch.uint8, device=device)
        self.tensor = self._bytes[GUARD_BYTES:-GUARD_BYTES].fill_(0xFF).view(dtype).view(shape)

    @classmethod
    def copy_of(cls, tensor):
        guarded = cls(tensor.shape, tensor.dtype, tensor.device)
        guarded.tensor.copy_(tensor)
        return guarded

    def is_intact(self):
        return bool((self._bytes[:GUARD_BYTES] == GUARD).all() and (self._bytes[-GUARD_BYTES:] == GUARD).all())


@contextmanager
def dirty_allocations():
    """Fills every `torch.empty` with NaN, as deterministic mode does. No argument lets a caller poison the LSE."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def run(backend, call, **options):
    """Returns (out, lse) from `backend`, having given it a dirty output and a dirty workspace of the exact size."""
    arguments = call.arguments | options | {"pipeline": backend.name, "return_lse": True}
    q, v = arguments["q"], arguments.get("v", arguments.get("v_cache"))
    own_out = Guarded((*q.shape[:-1], v.shape[-1]), q.dtype, q.device)
    arguments.setdefault("out", own_out.tensor)
    explanation = rapt.explain(call.fn, **arguments)
    assert f"{explanation.pipeline}.".startswith(f"{backend.name}.")  # a back end, or one pipeline
    workspace = Guarded((explanation.workspace_bytes,), torch.uint8, q.device)

    with dirty_allocations():
        out, lse = call.fn(**arguments, workspace=workspace.tensor)

    assert out is arguments["out"]
    assert lse.shape == out.shape[:-1]
    assert own_out.is_intact(), "the call wrote outside its output"
    assert workspace.is_intact(), "the call wrote outside its workspace"
    return out, lse


def options_of(call, index, options):
    """The oracle's options for one sequence, cut from those of the whole call."""
    (q, k, _), start = call.sequences[index], call.starts[index]
    own = {name: value for name, value in options.items() if name not in NOT_FOR_THE_ORACLE and value is not None}
    for name in own.keys() & {"bias", "mask", "dense_block_mask"}:
        whole = own[name][(None,) * (4 - own[name].ndim)]
        own[name] = whole[index if len(whole) > 1 else 0, :, : len(q), : len(k)]
    if "dense_block_mask" in own:
        own["mask"] = own.pop("dense_block_mask") & own.get("mask", True)
    if "alibi_slopes" in own and own["alibi_slopes"].ndim == 2:
        own["alibi_slopes"] = own["alibi_slopes"][index]
    for name in own.keys() & {"tree_mask", "tree_positions"}:
        own[name] = own[name][start : start + len(q)]
    if isinstance(own.get("causal"), torch.Tensor):
        own["causal"] = bool(own["causal"][index])
    if own.keys() & {"score_mod", "mask_mod"}:
        own["request"] = index
    if "gains" in own:
        own["gains"] = own["gains"][index]
    return own


def assert_right(call, out, lse, /, *, only=None, **options):
    """Each sequence (or those in `only`) matches the oracle by itself, and rows that none owns are 0 and -inf."""
    outs = call.split(out)
    lses = [None] * len(outs) if lse is None else call.split(lse)
    shown = {name: value for name, value in options.items() if not isinstance(value, torch.Tensor | list)}
    for index in range(len(outs)) if only is None else only:
        q, k, v = call.sequences[index]
        name = f"{call.fn.__name__} {shown}, sequence {index} of {len(outs)} ({len(q)} queries, {len(k)} keys)"
        oracle.assert_matches(outs[index], lses[index], q, k, v, name=name, **options_of(call, index, options))

    padding = torch.ones(len(call.rows(out)), dtype=torch.bool)
    for start, (q, _, _) in zip(call.starts, call.sequences, strict=True):
        padding[start : start + len(q)] = False
    padding = padding.to(out.device)
    assert (call.rows(out)[padding] == 0).all(), "a padding row's output is not 0"
    assert lse is None or (call.rows(lse)[padding] == -math.inf).all(), "a padding row's LSE is not -inf"


def assert_largest_scores(call, found, **options):
    """`found` is what `return_max_logits` gave."""
    largest = torch.full_like(found, -math.inf, dtype=torch.float64)
    for index, (q, k, _) in enumerate(call.sequences):
        own = options_of(call, index, options | {"sinks": None, "gains": None})
        if len(q) and len(k):
            largest = largest.maximum(oracle.masked_scores(q, k, **own).amax((1, 2)))
    tolerance = oracle.CAPPED_LSE_TOLERANCE if options.get("softcap") else oracle.LSE_TOLERANCE
    torch.testing.assert_close(found.double(), largest, rtol=tolerance, atol=tolerance)


def assert_saturated_rows_are_exact(call, out, **options):
    """A row that its first key saturates is that key's value, not a rounding error away. Returns how many there are.

    The backward pass subtracts the two, so an error that the usual bound allows would swamp dQ and dK.
    """
    count = 0
    for index, ((q, k, v), found) in enumerate(zip(call.sequences, call.split(out), strict=True)):
        if len(q) and len(k):
            exact, _ = oracle.attend(q, k, v, **options_of(call, index, options))
            value = v[0].double().repeat_interleave(q.shape[1] // k.shape[1], 0)
            true_distance, distance = ((x - value).norm(dim=-1) / value.norm(dim=-1) for x in (exact, found))
            saturated = true_distance < torch.finfo(q.dtype).eps / 8
            # Rounding to nearest at most doubles the distance from a number that the dtype holds.
            wrong = saturated & ~(distance <= 2.5 * true_distance + 1e-5)
            assert not wrong.any(), f"sequence {index}: (row, head) {oracle.where(wrong)} miss their key's value"
            count += int(saturated.sum())
    return count


def check(backend, call, **options):
    out, lse = run(backend, call, **options)
    assert_right(call, out, lse, **options)
    return out, lse


def check_dropout(pipeline, call, same_call=None):
    """Under one seed, the pipeline drops the weights that plain PyTorch does, which may be given another layout."""
    results = []
    for name, own in ((pipeline, call), ("torch", same_call or call)):
        torch.manual_seed(1)
        results.append(own.rows(own.fn(**own.arguments, dropout_p=0.3, pipeline=name)))
    torch.testing.assert_close(*results, rtol=2e-3, atol=4e-3)


def assert_rows_are(result, values):
    """Every element of `result[i]` is `values[i]`, to the result's precision. Zeros and infinities are exact."""
    expected = torch.as_tensor(values, dtype=torch.float64, device=result.device)
    expected = expected[(..., *(None,) * (result.ndim - expected.ndim))].expand(result.shape)
    if result.dtype == torch.float32:
        torch.testing.assert_close(result.double(), expected, rtol=1e-5, atol=1e-5)
    else:
        torch.testing.assert_close(result.double(), expected, rtol=torch.finfo(result.dtype).eps, atol=0)


def assert_same_bits(got, expected, what="the results"):
    """For two tensors, or two (out, lse) pairs."""
    pairs = [(got, expected)] if isinstance(got, torch.Tensor) else zip(got, expected, strict=True)
    for a, b in pairs:
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[a.dtype.itemsize]
        differ = (a.view(bits) != b.view(bits)).nonzero()
        assert not len(differ), f"{what} differ in {len(differ)} of {a.numel()} places, first at {differ[0].tolist()}"
