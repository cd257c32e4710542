"""Attention over a padded batch, packed sequences or a paged cache."""

from typing import Any, Unpack

from torch import Tensor

from rapt.ops.eight_bit import add_diversions
from rapt.ops.max_logits import attend_with_max_logits
from rapt.ops.operation import as_asked
from rapt.ops.paged import PAGED
from rapt.ops.unpaged import ATTENTION, dense_inputs, packed_inputs, varlen_inputs
from rapt.problem.options import PagedKeywords, UnpagedKeywords, with_options
from rapt.problem.step import take_causal_flags

add_diversions()


@with_options
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: str = "bshd",
    q_lens: Tensor | None = None,
    kv_lens: Tensor | None = None,
    return_max_logits: bool = False,
    **options: Unpack[UnpagedKeywords],
) -> Tensor | tuple[Tensor, ...]:
    """Attention over a batch of sequences of one stored length.

    A row that sees no key, and any padding row, gives output 0 and LSE -inf (a real row with a sink gives the sink's
    logit). Nothing is read back from the device, so the call can be captured in a CUDA graph.

    The output and the LSE are differentiable, once, in q, k, v, bias, sinks and the tensors that score_mod captures.
    Padding gets gradient 0. Under autocast q, k and v are cast to its dtype.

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
        score_mod: f(score, batch, head, q_index, kv_index) gives each score anew, after scale, cap and biases and
            before masks. q_index is i + shift. It is elementwise PyTorch, and may index the tensors that it captures.
        mask_mod: f(batch, head, q_index, kv_index), likewise; True attends. All masks of a call apply together.
        block_mask: A `rapt.BlockMask`, or PyTorch's.
        sinks: [heads]: one more logit in each row's denominator, with no value.
        dropout_p: The chance, below 1, that a weight is dropped; the others are divided by 1 - dropout_p. It applies
            whenever it is not 0, follows torch.manual_seed, and leaves the LSE as it is.
        return_lse: Also return each row's log-sum-exp: fp32, natural log, of shape out.shape[:-1].
        return_max_logits: Also return, last, each head's largest visible score: fp32 [heads], -inf if there is none.
            It counts no sink, and has no gradient.
        deterministic: Gives the same gradient bits on every run, as the forward pass always does. None follows
            torch.use_deterministic_algorithms at the time of the backward pass.
        invariant: Gives a row's output and LSE the same bits in any batch, in any layout and in paged calls. They
            depend only on its query, its position and the keys that it sees. It takes no dropout.
        quantize: For 16-bit inputs, without gradients. "qk" takes the scores from 8-bit q and k, and "qkv" makes both
            products 8-bit. It takes head dims up to 256, and no dropout, invariant or return_max_logits.
        q_scale, k_scale, v_scale: For q, k and v in float8_e4m3fn, stored value * scale = true value. A float,
            [kv_heads] or [batch, kv_heads]; 1 by default. The output is then bf16, or of out's dtype.
        out: Where to write the output. It may have any strides, but may share no memory with an input. Like
            workspace, it is refused where a gradient is recorded.
        workspace: Scratch to use instead of allocating: contiguous uint8, 16-byte aligned, with any contents, of at
            least the size that `rapt.explain` reports.
        pipeline: Forces a pipeline ("hopper.forward") or a back end ("hopper", "portable" or "torch"). The backward
            pass then runs on the same back end.

    Returns:
        The output, shaped like q but with v's head dim, or (output, LSE) with return_lse.

    Raises:
        TypeError, ValueError: An argument is bad. Nothing has been launched.
        UnsupportedError: Rapt cannot run this combination, or alibi_slopes requires grad.
    """
    return _attend(dense_inputs(q, k, v, layout, q_lens, kv_lens), options, return_max_logits)


@with_options
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    *,
    q_lens: Tensor | None = None,
    kv_lens: Tensor | None = None,
    return_max_logits: bool = False,
    **options: Unpack[UnpagedKeywords],
) -> Tensor | tuple[Tensor, ...]:
    """Attention over sequences of different lengths, packed along one token axis.

    No longest length is needed: the work is planned on the device. Rows that no sequence owns give output 0 and LSE
    -inf. The options not listed here are those of `rapt.attention`, except that bias, mask and block_mask
    are refused.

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
    return _attend(varlen_inputs(q, k, v, q_offsets, kv_offsets, q_lens, kv_lens), options, return_max_logits)


@with_options
def packed_attention(
    *tensors: Tensor,
    layout: str,
    q_offsets: Tensor | None = None,
    kv_offsets: Tensor | None = None,
    q_lens: Tensor | None = None,
    kv_lens: Tensor | None = None,
    return_max_logits: bool = False,
    **options: Unpack[UnpagedKeywords],
) -> Tensor | tuple[Tensor, ...]:
    """Attention over q, k and v stacked in one, two or three tensors, in any non-paged layout of TransformerEngine.

    The tensors are read in place, and each gets one gradient, written in place. The options not listed here are those
    of `rapt.attention`; where the queries are packed along t, bias, mask and block_mask are refused.

    Args:
        tensors: (qkv,), (q, kv) or (q, k, v), as the layout has one, two or three parts.
        layout: Each tensor's axes, joined by "_": b batch, s tokens, t packed tokens, h heads, d dim, and 3 or 2 the
            axis along which (q, k, v) or (k, v) are stacked. One of
            "bs3hd", "sb3hd", "t3hd", "bsh3d", "sbh3d", "th3d",
            "bshd_bs2hd", "sbhd_sb2hd", "thd_t2hd", "bshd_bsh2d", "sbhd_sbh2d", "thd_th2d",
            "bshd_bshd_bshd", "sbhd_sbhd_sbhd", "thd_thd_thd",
            "sbhd_bshd_bshd", "bshd_sbhd_sbhd", "thd_bshd_bshd" and "thd_sbhd_sbhd".
        q_offsets: [batch + 1], as for `rapt.varlen_attention`. Needed if the queries have a t axis, else refused.
        kv_offsets: Likewise for keys. In "t3hd" and "th3d" it may be left out: the keys then take q_offsets and,
            unless kv_lens is given, q_lens.
        q_lens: [batch]. Stored query rows past a length are padding.
        kv_lens: Likewise for keys.

    Returns:
        The output in the queries' format (bshd, sbhd or thd), or (output, LSE) with return_lse.
    """
    inputs = packed_inputs(tensors, layout, q_offsets, kv_offsets, q_lens, kv_lens)
    return _attend(inputs, options, return_max_logits)


def _attend(inputs: tuple[Any, ...], options: UnpagedKeywords, return_max_logits: bool) -> Any:
    if return_max_logits is False:
        return as_asked(ATTENTION(inputs, options), options)
    return attend_with_max_logits(inputs, options, return_max_logits)


@with_options
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    q_rope: Tensor | None = None,
    q_offsets: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    tree_mask: Tensor | None = None,
    tree_positions: Tensor | None = None,
    **options: Unpack[PagedKeywords],
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a paged cache, for any mix of prefill, decode and speculative steps.

    The new tokens' keys must be in the cache already (see `rapt.append_kv`). To plan once for all the layers of a
    step, use `rapt.plan_paged`. The options not listed here are those of `rapt.attention`, except that bias, mask,
    block_mask and dropout are refused. As there, causal is False unless given. Under autocast q is cast to the cache's
    dtype, or to autocast's if the cache is FP8. Inputs may require grad, but there is no gradient: a backward pass
    that reaches the call raises `rapt.UnsupportedError`.

    Args:
        q: The new tokens' queries, [tokens, heads, dim].
        k_cache: [pages, page_size, kv_heads, dim], with any strides, in q's dtype, float8_e4m3fn or float8_e5m2.
        v_cache: [pages, page_size, kv_heads, v_dim]. It may be a view of k_cache's first columns.
        page_table: [batch, max_pages], int32 or int64. Entries for keys that no row sees may hold anything.
        kv_lens: [batch]: each request's keys, its new tokens included. 0 marks a padding request.
        q_rope: The queries' last columns, if they lie apart from q, as MLA's 64 rotary ones do.
        q_offsets: [batch + 1]: where each request's tokens lie in q. Without it, each request has one.
        k_scale: For an FP8 cache, stored value * scale = true value. A float or a [kv_heads] tensor; 1 by default.
        v_scale: Likewise for v_cache.
        q_scale: Likewise for q in float8_e4m3fn, which needs such caches. Any scale may then be [batch, kv_heads].
        tree_mask: Boolean [tokens, n]: which of its own request's new tokens each row sees, on top of causal. Older
            keys stay visible. A request may then have at most n new tokens, and ALiBi or a function is refused.
        tree_positions: [tokens]: each new token's position in its request, which a tree needs to go with a window.
        causal: May also be a [batch] tensor, with a flag for each request.
        invariant: Makes a row's bits depend only on its query, its position and the keys it sees, not on its batch
            mates, on page placement or on how the sequence was cut into chunks.

    Returns:
        The output, [tokens, heads, v_dim], or (output, LSE) with return_lse.
    """
    flags = take_causal_flags(options)
    inputs = q, k_cache, v_cache, page_table, kv_lens, q_offsets, tree_mask, tree_positions, flags
    return as_asked(PAGED((*inputs, k_scale, v_scale, q_rope), options), options)
