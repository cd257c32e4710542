"""Which of a layer's modules fused code may stand in for. The others are called, or refused where they cannot be."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from rapt.problem.errors import UnsupportedError
from rapt.problem.tensors import COMPUTE_DTYPES, check_shape, check_tensor

TRANSFORMERS_MODELING = "transformers.models.deepseek_v4.modeling_deepseek_v4"
# PyTorch has no public way to ask for a module's hooks.
HOOKS = {
    "_forward_hooks": "a forward hook",
    "_forward_pre_hooks": "a forward pre-hook",
    "_backward_hooks": "a backward hook",
    "_backward_pre_hooks": "a backward pre-hook",
}


def has_global_hooks() -> bool:
    return any(getattr(torch_module, f"_global{name}") for name in HOOKS)


def customisation(module: nn.Module) -> str | None:
    """What a call of the module does besides the forward of its class, if anything."""
    own = vars(module)
    for name, hook in HOOKS.items():
        if own[name]:
            return f"has {hook}"
    return _patch(module)


def _patch(module: nn.Module) -> str | None:
    if "forward" not in vars(module):
        return None
    # With a `device_map`, accelerate wraps each forward to move its inputs, which within a layer are in place already.
    hook, wrapped = getattr(module, "_hf_hook", None), getattr(module.forward, "__wrapped__", module.forward)
    if type(hook).__name__ == "AlignDevicesHook" and getattr(wrapped, "__func__", None) is type(module).forward:
        return "has offloaded weights" if getattr(hook, "offload", False) else None
    return "has a replaced forward"


def _replacement(module: object, forward: object) -> str | None:
    """A subclass that keeps the forward, as a parametrization makes, is no replacement."""
    found = getattr(type(module), "forward", None)
    if found is forward or getattr(found, "__module__", None) == TRANSFORMERS_MODELING:
        return None
    return f"was replaced by a {type(module).__name__}"


def why_not_stock_forward(module: Any) -> str | None:
    """For transformers' attention, whose hooks can be taken over."""
    return _replacement(module, nn.Module.forward) or _patch(module)


def why_not_stock(module: Any) -> str | None:
    """For a module that only holds parameters here, such as a compressor."""
    return _replacement(module, nn.Module.forward) or customisation(module)


def why_not_stock_norm(norm: Any, eps: float, weighted: bool = True) -> str | None:
    if reason := _replacement(norm, nn.RMSNorm.forward) or customisation(norm):
        return reason
    own = vars(norm)
    if (found := own.get("eps", own.get("variance_epsilon"))) != eps:
        return f"has eps {found}, not the config's {eps}"
    if (getattr(norm, "weight", None) is not None) != weighted:
        return "has no weight" if weighted else "has a weight"
    return None


def fuses_norm(norm: nn.Module | None, eps: float, weighted: bool = True) -> bool:
    """None is the norm of each query head, which is a module only in a converted model."""
    return norm is None or not (why_not_stock_norm(norm, eps, weighted) or has_global_hooks())


def call_norm(name: str, norm: nn.Module, x: Tensor) -> Tensor:
    """In the dtype of x, contiguous, and a copy, since a hook may have kept the result that kernels go on to rotate."""
    out = check_tensor(f"the result of {name}", norm(x), COMPUTE_DTYPES, x.device)
    check_shape(f"the result of {name}", out, x.shape, "that of its input")
    return out.to(x.dtype, memory_format=torch.contiguous_format, copy=True)


def uncalled_modules(layer: Any) -> Iterator[tuple[str, Any]]:
    """Outermost first, so that a wrapper is met before the members that it lacks."""
    if layer.kind == "sliding":
        return
    for name in ("compressor", "compressor.indexer") if layer.kind == "csa" else ("compressor",):
        module = layer.compressor if name == "compressor" else layer.compressor.indexer
        yield name, module
        if "rotary_emb" in module._modules:
            yield f"{name}.rotary_emb", module.rotary_emb
    if layer.kind == "csa":
        yield "compressor.indexer.scorer", module.scorer


def refuse_bypassed(layer: Any, cached: bool) -> None:
    """Raises if the layer would skip a hook, or the forward of a module that the user put in."""
    for name, module in uncalled_modules(layer):
        if reason := why_not_stock(module):
            raise UnsupportedError(
                f"layer {layer.layer_idx}'s {name} {reason}, but Rapt never calls that module; "
                "hook or wrap the layer itself, its projections or its norms"
            )
        norm = module._modules.get("kv_norm") if cached else None
        if norm is not None and (reason := why_not_stock_norm(norm, layer.config.rms_norm_eps)):
            raise UnsupportedError(
                f"layer {layer.layer_idx}'s {name}.kv_norm {reason}, but with a cache it is fused into the "
                "compressor's kernel and never called; restore it, or run without a cache"
            )
