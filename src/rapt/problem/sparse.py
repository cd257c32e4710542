"""Describes a sparse attention call, in which each token has its own list of rows, shared by all its heads."""

from typing import NamedTuple

import torch
from torch import Tensor

from rapt.problem.call import check_sinks
from rapt.problem.dsv4.formats import FORMATS, RowFormat, check_format, check_pool, pages_are_aligned
from rapt.problem.errors import UnsupportedError
from rapt.problem.features import Feature
from rapt.problem.memory import is_aligned, is_fake
from rapt.problem.options import Options, Scoring, check_options, window_bounds
from rapt.problem.scalars import check_flag, integer
from rapt.problem.spec import MAX_HEAD_DIM, MAX_ROWS, Addressing
from rapt.problem.tensors import COMPUTE_DTYPES, INDEX_DTYPES, check_out, check_shape, check_tensor, refuse_gradients


class SparseProblem(NamedTuple):
    """All that the host knows of the call and that bears on its pipeline, config and workspace."""

    dtype: torch.dtype
    tokens: int
    heads: int
    dim: int
    v_dim: int
    rows: int  # of kv and extra_kv together
    longest: int  # a bound on one token's list: k, or with offsets the size of indices
    ragged: bool  # the lists are cut by offsets
    scale: float
    softcap: float | None = None
    aligned: bool = True  # q, out and both sources have contiguous rows that start at multiples of 16 bytes
    deterministic: bool = False  # of a backward pass
    invariant: bool = False  # no token is split, so its bits depend on its own list alone
    kv_format: str | None = None
    plain_extra: bool = False  # kv has a format, and extra_kv has q's dtype
    key_stats: bool = False  # `SparseOperands.key_stats` is wanted; no token is split

    @property
    def features(self) -> list[Feature]:
        asked = {
            Feature.SOFTCAP: self.softcap is not None,
            Feature.DETERMINISTIC: self.deterministic,
            Feature.INVARIANT: self.invariant,
            Feature.FP8_ROWS: self.kv_format is not None,
            Feature.MIXED_ROWS: self.plain_extra,
            Feature.KEY_STATS: self.key_stats,
        }
        return [feature for feature, is_asked in asked.items() if is_asked]

    @property
    def row_format(self) -> RowFormat | None:
        return None if self.kv_format is None else FORMATS[self.kv_format]

    @property
    def kv_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def entries(self) -> int:
        """A bound on all lists together."""
        return self.longest if self.ragged else self.longest * self.tokens


class SparseInputs(NamedTuple):
    """The differentiable tensors come first."""

    q: Tensor  # [tokens, heads, dim]
    kv: Tensor  # [rows, dim] or [pages, page_size, dim]; with a format, uint8 [pages, page_size, row bytes]
    extra_kv: Tensor | None  # likewise, with a page size of its own
    sinks: Tensor | None
    indices: Tensor  # [tokens, k], or flat
    offsets: Tensor | None


class SparseGradients(NamedTuple):
    """A backward pass's own tensors. The pipeline writes every element of the results."""

    out: Tensor  # given
    lse: Tensor | None  # given, if the loss used the LSE
    q: Tensor
    kv: Tensor  # contiguous, like extra_kv's
    extra_kv: Tensor | None
    sinks: Tensor | None


class SparseOperands(NamedTuple):
    inputs: SparseInputs
    out: Tensor  # [tokens, heads, v_dim]
    lse: Tensor | None  # [tokens, heads], fp32
    gradients: SparseGradients | None = None  # makes this a backward pass, which reads `out` and `lse`
    key_stats: Tensor | None = None  # fp32 [2, tokens, heads]: the largest score, and the LSE without the sink


def pool_rows(kv: Tensor) -> int:
    return kv.shape[0] * kv.shape[1] if kv.ndim == 3 else kv.shape[0]


def has_format(kv: Tensor) -> bool:
    return kv.dtype == torch.uint8


def as_pages(kv: Tensor) -> Tensor:
    """A [pages, page_size, dim] view, with pages of one row wherever one stride reaches every row."""
    if has_format(kv):  # its page size says where the scales are
        return kv
    if kv.ndim == 2:
        return kv.unsqueeze(1)
    pages, page_size, dim = kv.shape
    if pages <= 1 or page_size <= 1 or kv.stride(0) == page_size * kv.stride(1):
        return kv.as_strided((pages * page_size, 1, dim), (kv.stride(0 if page_size == 1 else 1), 0, kv.stride(2)))
    return kv


def check_sparse_options(options: Options) -> Scoring:
    """Rows have no positions and no order, so the options that need those are refused."""
    check_flag("invariant", options.invariant)
    scoring = check_options(options._replace(invariant=False), Addressing.DENSE)
    given = {
        "causal": options.causal,
        "window": window_bounds(options.window) != (None, None),
        "align": scoring.window.top_left,
        "bias": options.bias is not None,
        "mask": options.mask is not None,
        "alibi_slopes": options.alibi_slopes is not None,
        "dropout_p": scoring.dropout_p > 0,
        "score_mod": options.score_mod is not None,
        "mask_mod": options.mask_mod is not None,
        "block_mask": options.block_mask is not None,
    }
    for name, is_given in given.items():
        if is_given:
            raise UnsupportedError(
                f"{name} was given to a sparse call, which does not take it: indices alone say what a token sees"
            )
    return scoring


def describe_sparse(inputs: SparseInputs, v_dim: int | None, kv_format: str | None, options: Options) -> SparseProblem:
    scoring = check_sparse_options(options)
    q = check_tensor("q", inputs.q, COMPUTE_DTYPES, axes=("tokens", "heads", "dim"))
    tokens, heads, dim = q.shape
    if heads == 0 or not 1 <= dim <= MAX_HEAD_DIM:
        raise ValueError(f"q has {heads} heads of dim {dim}; it must have some, of a dim from 1 to {MAX_HEAD_DIM}")
    v_dim = dim if v_dim is None else integer("v_dim", v_dim, least=1)
    if v_dim > dim:
        raise ValueError(f"v_dim is {v_dim}; it must be at most {dim}, since the value is kv's first v_dim columns")
    check_sinks(inputs.sinks, heads, q.device)
    sources = _check_sources(inputs, kv_format)
    problem = SparseProblem(
        dtype=q.dtype,
        tokens=tokens,
        heads=heads,
        dim=dim,
        v_dim=v_dim,
        rows=sum(map(pool_rows, sources)),
        longest=_check_lists(inputs),
        ragged=inputs.offsets is not None,
        scale=scoring.scale_for(dim),
        softcap=scoring.softcap,
        invariant=options.invariant,
        kv_format=kv_format,
        plain_extra=has_format(sources[0]) and not has_format(sources[-1]),
    )
    _check_limits(problem)
    written = []
    if options.out is not None:
        written.append(check_out(options.out, q, (tokens, heads, v_dim), inputs._asdict()))
        refuse_gradients({"out": options.out})
    return problem if is_fake(q) else problem._replace(aligned=all(map(_is_aligned, (q, *sources, *written))))


def _is_aligned(tensor: Tensor) -> bool:
    return pages_are_aligned(tensor) if has_format(tensor) else is_aligned(tensor)


def _check_sources(inputs: SparseInputs, kv_format: str | None) -> list[Tensor]:
    q, extra_kv = inputs.q, inputs.extra_kv
    if kv_format is None:
        sources = [_check_plain("kv", inputs.kv, q)]
    else:
        if (dim := check_format(kv_format).dim) != q.shape[-1]:
            raise ValueError(f"q has head dim {q.shape[-1]}; with kv_format={kv_format!r} it must be {dim}")
        sources = [check_pool("kv", inputs.kv, kv_format, q.device)]
    if kv_format is not None and extra_kv is not None and getattr(extra_kv, "dtype", None) not in COMPUTE_DTYPES:
        sources.append(check_pool("extra_kv", extra_kv, kv_format, q.device))
    elif extra_kv is not None:
        sources.append(_check_plain("extra_kv", extra_kv, q))
    steps = [source.stride(-1) for source in sources if source.numel() and source.shape[-1] > 1]
    if len(steps) == 2 and steps[0] != steps[1]:
        raise UnsupportedError(f"kv and extra_kv have strides {steps} along dim; they must have the same, best 1")
    return sources


def _check_plain(name: str, value: object, q: Tensor) -> Tensor:
    if isinstance(value, Tensor) and has_format(value):
        raise TypeError(f"{name} has dtype torch.uint8; it must be {q.dtype}, or else kv_format must name its format")
    source = check_tensor(name, value, (q.dtype,), q.device)
    if source.ndim not in (2, 3):
        raise ValueError(f"{name} has shape {list(source.shape)}; it must be [rows, dim] or [pages, page_size, dim]")
    if source.shape[-1] != q.shape[-1]:
        raise ValueError(f"q has head dim {q.shape[-1]} and {name} has {source.shape[-1]}; they must be equal")
    return source


def _check_lists(inputs: SparseInputs) -> int:
    tokens, device = inputs.q.shape[0], inputs.q.device
    indices = check_tensor("indices", inputs.indices, INDEX_DTYPES, device)
    if inputs.offsets is not None:
        offsets = check_tensor("offsets", inputs.offsets, INDEX_DTYPES, device)
        check_shape("offsets", offsets, (tokens + 1,), "[tokens + 1]")
        if indices.ndim != 1:
            raise ValueError(f"indices has shape {list(indices.shape)}; with offsets it must be 1-D")
    elif indices.ndim != 2 or indices.shape[0] != tokens:
        raise ValueError(f"indices has shape {list(indices.shape)}; it must be [{tokens}, k], or 1-D with offsets")
    return indices.shape[-1]


def _check_limits(problem: SparseProblem) -> None:
    for subject, count in (
        ("q has {} pairs of token and head", problem.tokens * problem.heads),
        ("kv and extra_kv have {} rows", problem.rows),
        ("indices has {} entries", problem.entries),
    ):
        if count > MAX_ROWS:
            raise ValueError(f"{subject.format(count)}; there may be at most {MAX_ROWS}")
