"""Tells a user who asks for "rapt" which of a model's attention layers cannot run on it."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel

from rapt.problem.errors import UnsupportedError


def with_clear_refusals(init: Callable[..., None]) -> Callable[..., None]:
    """Wraps `PreTrainedModel.__init__`. Some models then look their attention class up by name, and would find none."""

    @functools.wraps(init)
    def wrapper(self: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if self.config._attn_implementation == "rapt":
            for table in _class_tables(type(self)):
                table.setdefault("rapt", functools.partial(_refuse, tuple(table)))

    return wrapper


def _class_tables(model: type) -> Iterator[dict[str, Any]]:
    for base in model.__mro__:
        for name, value in getattr(sys.modules.get(base.__module__), "__dict__", {}).items():
            if name.endswith("ATTENTION_CLASSES") and isinstance(value, dict):
                yield value


def _refuse(names: tuple[str, ...], config: Any = None, *args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError(
        f"the model of {type(config).__name__} does not run on Rapt: its attention classes are its own, for "
        f"{', '.join(map(repr, names))}. Load it with one of those. If it is part of a larger model, name the "
        'parts that Rapt should take, as in attn_implementation={"text_config": "rapt"}'
    )


def warn_of_own_attention(model: PreTrainedModel) -> None:
    """Speaks once for a whole model, and so not while a larger one is being built around it."""
    layers = [*_asked_for_rapt(model, False)]
    if not layers or _is_being_built_into_another(model):
        return
    name = type(model).__name__
    if not any(map(_calls_rapt, layers)):
        warnings.warn(
            f"{name} does not run on Rapt: no layer of it uses transformers' AttentionInterface", stacklevel=3
        )
    elif own := sorted({type(layer).__name__ for layer in layers if _has_own_attention(layer)}):
        warnings.warn(f"{name} runs on Rapt only in part. These keep their own code: {', '.join(own)}", stacklevel=3)


def _asked_for_rapt(module: nn.Module, inherited: bool) -> Iterator[nn.Module]:
    asked = module.config._attn_implementation == "rapt" if isinstance(module, PreTrainedModel) else inherited
    if asked:
        yield module
    for child in module.children():
        yield from _asked_for_rapt(child, asked)


def _is_being_built_into_another(model: PreTrainedModel) -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        builder = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(builder, PreTrainedModel) and builder is not model:
            return True
        frame = frame.f_back
    return False


def _has_own_attention(layer: nn.Module) -> bool:
    """One with projections. Not a wrapper around another, nor PyTorch's, which mostly just pools."""
    if not type(layer).__name__.endswith("Attention") or isinstance(layer, nn.MultiheadAttention):
        return False
    inner = [*layer.modules()]
    return len(inner) > 1 and not any(map(_calls_rapt, inner)) and not any(map(_has_own_attention, inner[1:]))


def _calls_rapt(layer: nn.Module) -> bool:
    kind: Any = type(layer)
    return _uses_interface(kind) and getattr(getattr(layer, "config", None), "_attn_implementation", "rapt") == "rapt"


@functools.lru_cache(maxsize=1024)
def _uses_interface(kind: type) -> bool:
    methods = [
        x for base in kind.__mro__ if base is not nn.Module for x in vars(base).values() if inspect.isfunction(x)
    ]
    codes = [getattr(inspect.unwrap(method), "__code__", None) for method in methods]
    uses = any(code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names for code in codes)
    return uses and not issubclass(kind, PreTrainedModel)
