"""The mask and attention functions of a context-parallel model. The mask carries the ranks' step to each layer."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import masking_utils

from rapt.integrations.transformers import keywords
from rapt.integrations.transformers.functions import MaskFunction
from rapt.integrations.transformers.masks import read_mask_function
from rapt.problem.errors import UnsupportedError

CURRENT = threading.local()


@dataclass
class Step:
    """One rank's part in one call of the model."""

    attention: Callable[..., Any]  # with the group and the offsets
    tokens: int
    loss_arguments: dict[str, Any]
    attended: bool = False
    scored: bool = False


def current_step() -> Step:
    step: Step | None = getattr(CURRENT, "step", None)
    if step is None:
        raise UnsupportedError("a part of a context-parallel model was called by itself; call the whole model")
    return step


def _refuse_use(*args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError("the model computes with its mask, of which a context-parallel rank has only a part")


class SharedMask:
    """A causal window over the whole sequence. It outlives the call, for layers that checkpointing runs again."""

    def __init__(self, step: Step, left: int | None, is_window: bool) -> None:
        self.step, self.left, self.is_window = step, left, is_window

    def to(self, *args: Any, **kwargs: Any) -> "SharedMask":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'SharedMask' object has no attribute {name!r}")
        _refuse_use()

    __torch_function__: Any = classmethod(_refuse_use)
    __getitem__ = _refuse_use


def make_mask(
    mask_function: MaskFunction = masking_utils.causal_mask_function, attention_mask: Any = None, **hints: Any
) -> SharedMask:
    """A model may make masks that no layer uses, so it is the layer that refuses one."""
    if isinstance(attention_mask, SharedMask):
        return attention_mask
    _, pattern = read_mask_function(
        mask_function, torch.device(hints.get("device", "cpu")), hints.get("use_vmap", True)
    )
    if pattern is None or pattern.right != 0 or pattern.labels or pattern.positions:
        return SharedMask(current_step(), None, is_window=False)
    return SharedMask(current_step(), pattern.left, is_window=True)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    deterministic: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, dim] to [1, tokens, heads, v_dim], on this rank's tokens."""
    name, mask = type(module).__name__, attention_mask
    if not isinstance(mask, SharedMask) or not mask.is_window:
        raise UnsupportedError(f"context parallelism needs a causal mask or a sliding window, and {name} has another")
    if query.shape[2] != mask.step.tokens or key.shape[2] != mask.step.tokens:
        raise UnsupportedError(f"{name} attends over other tokens than the model's input, which ranks cannot share")
    if dropout:
        raise UnsupportedError(f"{name} has dropout {dropout}, and context-parallel attention has none; set it to 0")
    for argument in ("position_bias", "indices"):
        if others.get(argument) is not None:
            raise UnsupportedError(f"{name} passes {argument}, which context-parallel attention does not take")
    keywords.refuse_others(others, {*keywords.registered.ignored, "position_ids", "is_causal", "sliding_window"})
    mask.step.attended = True
    qkv = (x.transpose(1, 2) for x in (query, key, value))
    options = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "deterministic": deterministic or None}
    return mask.step.attention(*qkv, window=(mask.left, 0), **options), None
