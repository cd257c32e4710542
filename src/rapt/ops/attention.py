"""Attention over a padded batch, packed sequences or a paged cache."""

from torch import Tensor

from rapt.ops.launch import run_attention
from rapt.problem.dense import describe_dense
from rapt.problem.options import Options, Window
from rapt.problem.paged import describe_paged
from rapt.problem.varlen import describe_varlen


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: str = "bshd",
    q_lens: Tensor | None = None,
    kv_lens: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: str = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    deterministic: bool | None = None,
    invariant: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    pipeline: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a batch of sequences of one stored length.

    A row that sees no key, and any padding row, gives output 0 and LSE -inf (a real row with a sink gives the sink's
    logit). Nothing is read back from the device, so the call can be captured in a CUDA graph.

    Args:
        q: Queries, [batch, tokens, heads, dim] in the default layout; fp16, bf16 or fp32, with any strides.
        k: Keys, [batch, keys, kv_heads, dim]. Query head h reads KV head h // (heads // kv_heads).
        v: Values, [batch, keys, kv_heads, v_dim]. Either head dim may be up to 576.
        layout: The axis order of q, k, v and the output: "bshd", "bhsd" or "sbhd".
        q_lens: [batch], int32 or int64. Query rows past a length are padding.
        kv_lens: Likewise for keys. Padding keys never affect the result, even if they hold NaN.
        causal: Caps the window's right bound at 0.
        window: (left, right): row i sees keys i + shift - left <= j <= i + shift + right. -1 or None is unbounded.
        align: "bottom_right" for shift = kv_len - q_len, or "top_left" for shift = 0.
        scale: Multiplies q.k; dim ** -0.5 by default.
        softcap: Turns a scaled score s into softcap * tanh(s / softcap), before biases and masks.
        bias: Added to the scores; broadcasts to [batch, heads, tokens, keys] in every layout.
        mask: Boolean, True attends; broadcasts like bias.
        alibi_slopes: [heads] or [batch, heads]; adds -slope * |i + shift - j|. See `rapt.alibi_slopes`.
        sinks: [heads]: one more logit in each row's denominator, with no value.
        dropout_p: Must be 0.
        return_lse: Also return each row's log-sum-exp: fp32, natural log, of shape out.shape[:-1].
        deterministic: Concerns gradients. The forward pass gives the same bits on every run, whatever this is.
        invariant: For paged calls only; must be False here.
        out: Where to write the output. It may have any strides, but may share no memory with an input.
        workspace: Scratch to use instead of allocating: contiguous uint8, 16-byte aligned, with any contents, of at
            least the size that `rapt.explain` reports.
        pipeline: Forces a pipeline ("hopper.forward") or a back end ("hopper", "portable" or "torch").

    Returns:
        The output, shaped like q but with v's head dim, or (output, LSE) with return_lse.

    Raises:
        TypeError, ValueError: An argument is bad. Nothing has been launched.
        UnsupportedError: Rapt cannot run this combination, or the call would have to record a gradient.
    """
    options = Options(
        causal=causal,
        window=window,
        align=align,
        scale=scale,
        softcap=softcap,
        bias=bias,
        mask=mask,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout_p=dropout_p,
        return_lse=return_lse,
        deterministic=deterministic,
        invariant=invariant,
        out=out,
        workspace=workspace,
        pipeline=pipeline,
    )
    return run_attention(describe_dense(q, k, v, layout, q_lens, kv_lens, options), options)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    *,
    q_lens: Tensor | None = None,
    kv_lens: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: str = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    deterministic: bool | None = None,
    invariant: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    pipeline: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over sequences of different lengths, packed along one token axis.

    No longest length is needed: the work is planned on the device. Rows that no sequence owns give output 0 and LSE
    -inf. The options not listed here are those of `rapt.attention`, except that bias, mask and invariant are refused.

    Args:
        q: Queries, [tokens, heads, dim].
        k: Keys, [keys, kv_heads, dim].
        v: Values, [keys, kv_heads, v_dim].
        q_offsets: [batch + 1], int32 or int64. Sequence b is stored from row q_offsets[b] up to q_offsets[b + 1].
        kv_offsets: Likewise for k and v.
        q_lens: [batch]. If given, a sequence uses only this many of its stored rows, and the rest is a gap.
        kv_lens: Likewise for k and v.

    Returns:
        The output, [tokens, heads, v_dim], or (output, LSE) with return_lse.
    """
    options = Options(
        causal=causal,
        window=window,
        align=align,
        scale=scale,
        softcap=softcap,
        bias=bias,
        mask=mask,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout_p=dropout_p,
        return_lse=return_lse,
        deterministic=deterministic,
        invariant=invariant,
        out=out,
        workspace=workspace,
        pipeline=pipeline,
    )
    return run_attention(describe_varlen(q, k, v, q_offsets, kv_offsets, q_lens, kv_lens, options), options)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    q_offsets: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    tree_mask: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: str = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    deterministic: bool | None = None,
    invariant: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    pipeline: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a paged cache, for any mix of prefill, decode and speculative steps.

    The new tokens' keys must be in the cache already (see `rapt.append_kv`). To plan once for all the layers of a
    step, use `rapt.plan_paged`. The options not listed here are those of `rapt.attention`, except that bias and mask
    are refused. As there, causal is False unless given.

    Args:
        q: The new tokens' queries, [tokens, heads, dim].
        k_cache: [pages, page_size, kv_heads, dim], with any strides, in q's dtype or float8_e4m3fn.
        v_cache: [pages, page_size, kv_heads, v_dim]. It may be a view of k_cache's first columns.
        page_table: [batch, max_pages], int32 or int64. Entries for keys that no row sees may hold anything.
        kv_lens: [batch]: each request's keys, its new tokens included. 0 marks a padding request.
        q_offsets: [batch + 1]: where each request's tokens lie in q. Without it, each request has one.
        k_scale: For an FP8 cache, stored value * scale = true value. A float or a [kv_heads] tensor; 1 by default.
        v_scale: Likewise for v_cache.
        tree_mask: Boolean [tokens, n]: which of its own request's new tokens each row sees, on top of causal. Older
            keys stay visible. A request may then have at most n new tokens, and a window or ALiBi is refused.
        invariant: Makes a row's bits depend only on its query, its position and the keys it sees, not on its batch
            mates, on page placement or on how the sequence was cut into chunks.

    Returns:
        The output, [tokens, heads, v_dim], or (output, LSE) with return_lse.
    """
    options = Options(
        causal=causal,
        window=window,
        align=align,
        scale=scale,
        softcap=softcap,
        bias=bias,
        mask=mask,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout_p=dropout_p,
        return_lse=return_lse,
        deterministic=deterministic,
        invariant=invariant,
        out=out,
        workspace=workspace,
        pipeline=pipeline,
    )
    call = describe_paged(q, k_cache, v_cache, page_table, kv_lens, q_offsets, tree_mask, options, k_scale, v_scale)
    return run_attention(call, options)
