"""The arguments of `plan` that are not metadata, and the checks of a layer's tensors against them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.integrations._scalars import count, flag, number
from rapt.problem.errors import UnsupportedError
from rapt.problem.options import Options, check_options
from rapt.problem.scalars import check_choice, wrong_type
from rapt.problem.spec import Addressing
from rapt.problem.tensors import COMPUTE_DTYPES, FP8_CACHES, check_shape, check_tensor

DataType = str | torch.dtype
PagedCache = Tensor | tuple[Tensor, Tensor]


class Shapes(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    v_dim: int
    page_size: int
    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    out_dtype: torch.dtype

    def check_layer(self, q: Tensor, cache: PagedCache, layout: str, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns the caches as [pages, page_size, kv_heads, dim] views."""
        self._check_queries(q, device)
        views = []
        for part, dim in zip(_keys_and_values(cache), (self.dim, self.v_dim), strict=True):
            _check_planned_dtype("paged_kv_cache", part, "kv_data_type", self.kv_dtype)
            if part.ndim == 3:  # pages of one token may leave that axis out
                view = part.unsqueeze(1)
            else:
                view = part.transpose(1, 2) if layout == "HND" and part.ndim == 4 else part
            if view.shape[1:] != (self.page_size, self.kv_heads, dim):
                sizes = (self.page_size, self.kv_heads)[:: -1 if layout == "HND" else 1]
                raise ValueError(
                    f"paged_kv_cache has keys or values of shape {list(part.shape)}; as planned, in layout "
                    f"{layout!r}, they must be [pages, {sizes[0]}, {sizes[1]}, {dim}]"
                )
            views.append(view)
        return views[0], views[1]

    def check_ragged(self, q: Tensor, k: Tensor, v: Tensor, layout: str, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns k and v as [keys, kv_heads, dim] views."""
        self._check_queries(q, device)
        for name, x, dim in (("k", k, self.dim), ("v", v, self.v_dim)):
            _check_planned_dtype(name, x, "kv_data_type", self.kv_dtype)
            check_tensor(name, x, (self.kv_dtype,), device, tuple(layout))
            sizes = {"N": k.shape[layout.index("N")], "H": self.kv_heads, "D": dim}
            check_shape(name, x, tuple(sizes[axis] for axis in layout), f"as planned, in layout {layout!r}")
        return (k, v) if layout == "NHD" else (k.transpose(0, 1), v.transpose(0, 1))

    def _check_queries(self, q: Tensor, device: torch.device) -> None:
        _check_planned_dtype("q", q, "q_data_type", self.q_dtype)
        check_tensor("q", q, (self.q_dtype,), device, ("tokens", "heads", "dim"))
        check_shape("q", q, (len(q), self.heads, self.dim), "the heads and head dim that were planned")


def check_device(workspace: object, layout: str) -> torch.device:
    """Checks the arguments that every constructor starts with."""
    if not isinstance(workspace, Tensor):
        raise wrong_type("float_workspace_buffer", workspace, "a torch.Tensor on the device to run on")
    check_choice("kv_layout", layout, ("NHD", "HND"))
    return workspace.device


def _check_planned_dtype(name: str, value: object, planned_name: str, planned: torch.dtype) -> None:
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a torch.Tensor")
    if value.dtype != planned:
        raise ValueError(f"{name} has dtype {value.dtype}, but the plan was made with {planned_name}={planned}")


def _keys_and_values(cache: object) -> tuple[Tensor, ...]:
    if isinstance(cache, tuple | list) and len(cache) == 2:
        return tuple(cache)
    if not isinstance(cache, Tensor):
        raise wrong_type("paged_kv_cache", cache, "a tensor or a pair of tensors")
    if cache.ndim not in (4, 5) or cache.shape[1] != 2:
        raise ValueError(f"paged_kv_cache has shape {list(cache.shape)}; it must hold keys and values along axis 1")
    return cache.unbind(1)


def check_shapes(
    sizes: tuple[int, int, int, int, int], q_type: DataType | None, kv_type: DataType | None, out_type: DataType | None
) -> Shapes:
    names = ("num_qo_heads", "num_kv_heads", "the head dim", "head_dim_vo", "page_size")
    heads, kv_heads, dim, v_dim, page_size = (count(*named, least=1) for named in zip(names, sizes, strict=True))
    if heads % kv_heads:
        raise ValueError(f"num_qo_heads is {heads}; it must be a multiple of num_kv_heads, {kv_heads}")
    q = _dtype("q_data_type", q_type)
    kv = q if kv_type is None else _dtype("kv_data_type", kv_type)
    out = q if out_type is None else _dtype("o_data_type", out_type)
    # FP8 queries may be widened to the output's dtype, which holds each of their values.
    if out not in COMPUTE_DTYPES or not {q, kv} <= {out, *FP8_CACHES}:
        raise UnsupportedError(
            f"q_data_type, kv_data_type and o_data_type are {q}, {kv} and {out}; the last must be fp16, bf16 or fp32, "
            "and each of the others the same, float8_e4m3fn or float8_e5m2"
        )
    return Shapes(heads, kv_heads, dim, v_dim, page_size, q, kv, out)


def _dtype(name: str, value: object) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype):
        raise wrong_type(name, value, "a torch.dtype or the name of one")
    return dtype


class Scores(NamedTuple):
    causal: bool
    window_left: int
    scale: float
    softcap: float | None
    alibi: bool
    invariant: bool
    has_sinks: bool | None  # None leaves it to each run
    window_right: int

    def replaced(
        self, dim: int, causal: bool, mode: str, window_left: int, soft_cap: float | None, sm_scale: float | None
    ) -> "Scores":
        """With the options of `forward`. Those that it lacks stay."""
        kept = self.invariant, self.has_sinks, self.window_right
        return check_scores(dim, causal, mode, window_left, soft_cap, sm_scale, *kept)

    def options(self, slopes: Tensor | None, mask_mod: Callable[..., Any] | None) -> dict[str, Any]:
        return {
            "causal": self.causal,
            "window": (self.window_left, self.window_right),
            "scale": self.scale,
            "softcap": self.softcap,
            "alibi_slopes": slopes if self.alibi else None,
            "invariant": self.invariant,
            "mask_mod": mask_mod,
        }


def check_scores(
    dim: int,
    causal: bool,
    pos_encoding_mode: str,
    window_left: int,
    logits_soft_cap: float | None,
    sm_scale: float | None,
    invariant: bool,
    has_sinks: bool | None,
    window_right: int = -1,
) -> Scores:
    causal = flag("causal", causal)
    check_choice("pos_encoding_mode", pos_encoding_mode, ("NONE", "ROPE_LLAMA", "ALIBI"))
    if pos_encoding_mode == "ROPE_LLAMA":
        raise UnsupportedError("pos_encoding_mode is 'ROPE_LLAMA'; rotate q and k before they reach the cache instead")
    cap = 0.0 if logits_soft_cap is None else number("logits_soft_cap", logits_soft_cap)
    alibi = pos_encoding_mode == "ALIBI"
    # FlashInfer's bias grows with the key's position. Only up to the diagonal, and uncapped, is that Rapt's.
    if alibi and (cap > 0 or not causal):
        raise UnsupportedError("pos_encoding_mode is 'ALIBI'; it needs causal=True and no logits_soft_cap")
    scores = Scores(
        causal,
        count("window_left", window_left, least=-1),
        dim**-0.5 if sm_scale is None else number("sm_scale", sm_scale),
        cap if cap > 0 else None,
        alibi,
        invariant,
        None if has_sinks is None else flag("has_sinks", has_sinks),
        window_right,
    )
    check_options(Options(causal=causal, scale=scores.scale, softcap=scores.softcap), Addressing.PAGED)
    return scores


def is_invariant(fixed_split_size: int | None, disable_split_kv: bool) -> bool:
    fixed_split = fixed_split_size is not None and count("fixed_split_size", fixed_split_size, least=-1) > 0
    return fixed_split or bool(disable_split_kv)
