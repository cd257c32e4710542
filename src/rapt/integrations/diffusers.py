"""Rapt as an attention back end of Hugging Face diffusers. All but `register` is private."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.integrations._scalars import number, python_scalar
from rapt.problem.functions.expression import INPUT_NODES, apply, load, to_function
from rapt.problem.tensors import COMPUTE_DTYPES, FLOAT_DTYPES, broadcast, check_tensor

__all__ = ["register"]

_BACKENDS: dict[str, dict[str, Any]] = {"rapt": {}, "rapt_qk": {"quantize": "qk"}, "rapt_qkv": {"quantize": "qkv"}}
_TESTED = "0.44"
# score + bias[batch, head, key], lowered once and not in every call.
_ADD_KEY_BIAS = to_function(
    apply("add", INPUT_NODES.score, load(torch.empty(0, 0, 0), INPUT_NODES.batch, INPUT_NODES.head, INPUT_NODES.key))
)


def register() -> None:
    """Makes `model.set_attention_backend("rapt")` and `diffusers.attention_backend("rapt")` available.

    The names "rapt_qk" and "rapt_qkv" also pass `quantize`, and so are for inference in fp16 or bf16.
    """
    try:
        import diffusers
    except ImportError as error:
        raise ImportError(f"this needs diffusers: pip install diffusers ({error})", name=error.name) from error
    try:
        for name, options in _BACKENDS.items():
            _add_backend(name, _backend(options))
    except (ImportError, AttributeError, LookupError, TypeError) as error:
        raise rapt.UnsupportedError(
            f"Rapt {rapt.__version__} cannot add a back end to diffusers {diffusers.__version__} ({error}); "
            f"it is tested with diffusers {_TESTED}"
        ) from error


def _add_backend(name: str, attend: Callable[..., Any]) -> None:
    """The only use of diffusers' internals. Its back ends' names are a closed enum, which gets one more member."""
    from diffusers.models import attention_dispatch

    names: Any = attention_dispatch.AttentionBackendName
    registry: Any = attention_dispatch._AttentionBackendRegistry
    # diffusers drops in silence any argument that a back end does not name.
    if unknown := registry._supported_arg_names[names.NATIVE] - inspect.signature(attend).parameters.keys():
        raise TypeError(f"its attention takes {', '.join(sorted(unknown))}, which Rapt does not know")
    if (member := names.__members__.get(name.upper())) is None:
        member = str.__new__(names, name)
        member._name_, member._value_ = name.upper(), name
    registry.register(member)(attend)
    if member.name not in names.__members__:
        setattr(names, member.name, member)
        names._member_map_[member.name] = names._value2member_map_[name] = member
        names._member_names_.append(member.name)


def _backend(options: dict[str, Any]) -> Callable[..., Any]:
    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        _parallel_config: Any = None,
    ) -> Any:
        """The native back end's meaning, on [batch, tokens, heads, dim]. Heads may be grouped without `enable_gqa`."""
        if getattr(_parallel_config, "context_parallel_config", None) is not None:
            raise rapt.UnsupportedError('the model is context parallel, which the back end "rapt" does not support')
        if query.shape[0] != key.shape[0] or key.shape[0] != value.shape[0]:
            batch = max(query.shape[0], key.shape[0], value.shape[0])
            query, key, value = (x.expand(batch, -1, -1, -1) if x.shape[0] == 1 else x for x in (query, key, value))
        return rapt.attention(
            query,
            key,
            value,
            causal=is_causal,
            align="top_left",
            scale=python_scalar("scale", scale),
            dropout_p=number("dropout_p", dropout_p),
            return_lse=return_lse,
            **options,
            **({} if attn_mask is None else _mask_option(attn_mask, query, key)),
        )

    return attend


def _mask_option(mask: Tensor, query: Tensor, key: Tensor) -> dict[str, Any]:
    (batch, rows, heads, _), keys = query.shape, key.shape[1]
    if check_tensor("attn_mask", mask, (torch.bool, *FLOAT_DTYPES), query.device).shape == (batch, keys):
        mask = mask[:, None, None]
    pairs = broadcast("attn_mask", mask, (batch, heads, rows, keys), "[batch, heads, queries, keys]")
    if mask.dtype == torch.bool:
        return {"mask": mask}
    # The Hopper kernels take no bias that all queries share, but they take a function in both passes.
    if rows and (rows == 1 or pairs.stride(2) == 0) and mask.dtype in COMPUTE_DTYPES and not mask.requires_grad:
        return {"score_mod": _ADD_KEY_BIAS._replace(tensors=(pairs[:, :, 0],))}
    return {"bias": mask}
