"""`sparse_attention`: each token attends to its own list of rows."""

from torch import Tensor

from rapt.ops.sparse_autograd import attend_sparse
from rapt.problem.options import Options, WindowBounds
from rapt.problem.sparse import SparseInputs


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    offsets: Tensor | None = None,
    extra_kv: Tensor | None = None,
    v_dim: int | None = None,
    causal: bool = False,
    window: WindowBounds | None = None,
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
    """Attention in which each token has its own list of rows, shared by all its heads. A row is both key and value.

    Time follows the listed rows, not the size of kv. Rows that no list names are never read. The output and the LSE are
    differentiable, once, in q, kv, extra_kv and sinks.

    Args:
        q: Queries, [tokens, heads, dim]; fp16, bf16 or fp32, with any strides.
        kv: [rows, dim], or [pages, page_size, dim] with row r at [r // page_size, r % page_size].
        indices: [tokens, k], or flat with offsets; int32 or int64. -1 means no row, and may stand anywhere. A row
            that is listed twice counts twice.
        offsets: [tokens + 1]: token t has indices[offsets[t]:offsets[t + 1]].
        extra_kv: [more_rows, dim], numbered after kv's rows: keys that are not in the pool yet, for example.
        v_dim: The value is a row's first v_dim columns; all of them by default.

    scale, softcap, sinks, return_lse, deterministic, out, workspace and pipeline are as for `rapt.attention`. The other
    options must keep their defaults.

    Returns:
        The output, [tokens, heads, v_dim], or (output, LSE) with return_lse. A token with no row gives 0.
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
        dropout_p=dropout_p,
        return_lse=return_lse,
        deterministic=deterministic,
        invariant=invariant,
        out=out,
        workspace=workspace,
        pipeline=pipeline,
    )
    result, lse = attend_sparse(SparseInputs(q, kv, extra_kv, sinks, indices, offsets), v_dim, options)
    return (result, lse) if return_lse and lse is not None else result
