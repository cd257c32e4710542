"""Attention as its definition reads, one sequence at a time, and the error that Rapt promises against it.

Nothing here comes from `rapt`: a fault shared by the library and its judge would pass every test.
"""

import math

import torch

# An LSE comes from fp32 scores whatever the inputs' dtype. This much tells 1,000 visible keys from 1,001.
LSE_TOLERANCE = 5e-5
# A soft cap on 16-bit inputs may use the GPU's own tanh, whose relative error is 2^-11.
CAPPED_LSE_TOLERANCE = 2.0**-10


def _product(a, b):
    """Summed in fp32 and rounded once, as PyTorch does it. Its own 16-bit products are very slow on a CPU."""
    return (a.float() @ b.float()).to(a.dtype) if a.is_cpu and a.itemsize == 2 else a @ b


def _by_head(x, heads, dtype):
    return x.to(dtype).transpose(0, 1).repeat_interleave(heads // x.shape[1], 0)


def masked_scores(
    q,
    k,
    *,
    dtype=torch.float64,
    causal=False,
    window=None,
    align="bottom_right",
    scale=None,
    softcap=None,
    bias=None,
    mask=None,
    alibi_slopes=None,
    tree_mask=None,
    tree_positions=None,
    score_mod=None,
    mask_mod=None,
    request=0,
):
    """Returns [heads, queries, keys], with -inf for what is hidden.

    q is [queries, heads, dim], and k is [keys, kv_heads, dim]. `bias` and `mask` broadcast to the result,
    `alibi_slopes` is [heads], and `tree_mask` is [queries, at least queries]. The functions are called on whole tensors
    of indices, with `request` for the batch.
    """
    (queries, heads, dim), keys = q.shape, len(k)
    q, k = _by_head(q, heads, dtype), _by_head(k, heads, dtype)

    scores = _product(q, k.mT) * (dim**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)

    shift = {"bottom_right": keys - queries, "top_left": 0}[align]
    ahead = torch.arange(keys, device=q.device) - torch.arange(queries, device=q.device)[:, None] - shift
    if bias is not None:
        scores = scores + bias.to(dtype)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[:, None, None] * ahead.abs()).to(dtype)
    head, row, key = (torch.arange(n, device=q.device) for n in (heads, queries, keys))
    indices = key.new_full((), request), head[:, None, None], row[:, None] + shift, key
    if score_mod is not None:
        scores = score_mod(scores, *indices).to(dtype).expand_as(scores)

    visible = torch.ones_like(ahead, dtype=torch.bool)
    left, right = window or (None, None)
    if tree_positions is not None and left not in (None, -1):
        visible &= torch.cat([key[: keys - queries], tree_positions]) >= tree_positions[:, None] - left
    elif left not in (None, -1):
        visible &= ahead >= -left
    if right not in (None, -1):
        visible &= ahead <= right
    if causal:
        visible &= ahead <= 0
    if tree_mask is not None:
        visible[:, keys - queries :] &= tree_mask[:, :queries]
    if mask is not None:
        visible = visible & mask
    if mask_mod is not None:
        visible = visible & mask_mod(*indices)
    return scores.masked_fill(~visible, -math.inf)


def attend(q, k, v, *, dtype=torch.float64, sinks=None, gains=None, **options):
    """Returns out [queries, heads, v_dim] and LSE [queries, heads], with every step rounded to `dtype`.

    `sinks` is [heads], and `gains` is dropout's factor for each weight. The other options are `masked_scores`'.
    """
    scores = masked_scores(q, k, dtype=dtype, **options)
    heads, queries, keys = scores.shape
    sink = scores.new_full((heads,), -math.inf) if sinks is None else sinks.to(dtype)
    logits = torch.cat([scores, sink[:, None, None].expand(heads, queries, 1)], dim=-1)
    blind = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(blind, 0)  # or the NaNs of such a row would reach the gradients
    lse = logits.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    weights = logits.softmax(-1)[..., :keys].masked_fill(blind, 0)
    if gains is not None:
        weights = weights * gains.to(dtype)
    return _product(weights, _by_head(v, heads, dtype)).transpose(0, 1), lse.T


def score_rounding(lse):
    """The relative error that a weight takes from the rounding of the largest scores to fp32."""
    return 2.0**-24 * lse.nan_to_num(0, 0, 0).abs().max().item() if lse.numel() else 0


def _relative_error(x, exact, dim=None):
    error, size = (torch.linalg.vector_norm(y, dim=dim) for y in (x.double() - exact, exact))
    return torch.where(error == 0, 0, error / size)


def assert_matches(out, lse, q, k, v, *, name="the sequence", fewest_rows=0, peaked=False, **options):
    """Holds one sequence's results to the promised error. `lse` may be None; `options` are those of `attend`.

    With fewer than `fewest_rows` rows that are not 0, only the bound on each row applies. In fp32, the rounding of a
    few `peaked` scores decides a row's error, and plain PyTorch may by chance have none, so that much is granted.
    """
    exact, exact_lse = attend(q, k, v, **options)
    assert (out.shape, out.dtype) == (exact.shape, q.dtype)
    if lse is not None:
        assert (lse.shape, lse.dtype) == (exact_lse.shape, torch.float32)
    if not len(q):
        return

    plain, _ = attend(q, k, v, dtype=q.dtype, **options)
    eps = torch.finfo(q.dtype).eps + (score_rounding(exact_lse) if peaked else 0)
    error, allowed = _relative_error(out, exact), 2 * _relative_error(plain, exact) + 2 * eps
    # One wrong row vanishes in the norm of thousands. Rows scatter more than their sum, hence the further factor.
    # A row that sees no key has norm 0, so anything but exact zeros is wrong there. So is NaN anywhere.
    row_errors = _relative_error(out, exact, -1)
    wrong_rows = ~(row_errors <= 2 * (2 * _relative_error(plain, exact, -1).max() + 2 * eps))
    capped = options.get("softcap") is not None and q.dtype != torch.float32
    tolerance = CAPPED_LSE_TOLERANCE if capped else LSE_TOLERANCE
    wrong_lses = ~torch.isclose(exact_lse if lse is None else lse.double(), exact_lse, rtol=tolerance, atol=tolerance)

    # Read in one go: with many test processes on one GPU, every wait for it is long.
    few = exact.any(-1).sum() < fewest_rows
    verdicts = allowed.isfinite(), ~wrong_rows.any(), few | (error <= allowed), ~wrong_lses.any()
    bounded, rows_are_right, within_bound, lse_is_right = torch.stack(verdicts).tolist()
    assert bounded, f"{name} overflows plain PyTorch, which then sets no bound"
    assert rows_are_right, f"{name}: (row, head) {where(wrong_rows)} err by up to {row_errors.max():.3g}"
    assert within_bound, f"{name}: the relative error is {error:.3g}, and {allowed:.3g} is allowed"
    assert lse_is_right, (
        f"{name}: the LSE at (row, head) {where(wrong_lses)} is {lse[wrong_lses][:4].tolist()}, "
        f"not {exact_lse[wrong_lses][:4].tolist()}"
    )


def where(wrong):
    places = wrong.nonzero()
    return f"{places[:4].tolist()} ({len(places)} in all)"
