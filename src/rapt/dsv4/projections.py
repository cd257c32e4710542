"""The layer's matrix products. Those that share an input run as one where their weights lie end to end in memory."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from rapt.dsv4.fusion import customisation, has_global_hooks
from rapt.problem.tensors import COMPUTE_DTYPES


class GroupedLinear(nn.Linear):
    """Projects [tokens, groups, in_features], each group by its own rows of the weight."""

    def forward(self, input: Tensor) -> Tensor:
        tokens, groups, _ = input.shape
        by_group, weights = input.transpose(0, 1), self.weight.view(groups, -1, self.in_features).mT
        if torch.is_grad_enabled() or input.dtype != weights.dtype or torch.is_autocast_enabled(input.device.type):
            return torch.bmm(by_group, weights).transpose(0, 1)
        # Written token by token, so that the next projection needs no copy.
        out = input.new_empty((tokens, groups, weights.shape[2]))
        torch.bmm(by_group, weights, out=out.transpose(0, 1))
        return out


def input_dtypes(linear: Any, device: torch.device) -> tuple[torch.dtype, ...]:
    """Those that the module may take, as far as can be told."""
    known = are_plain([linear]) and linear.weight.dtype in COMPUTE_DTYPES
    return (linear.weight.dtype,) if known and not torch.is_autocast_enabled(device.type) else COMPUTE_DTYPES


def project(x: Tensor, linears: Sequence[Any]) -> Sequence[Tensor]:
    """Each module's output, dense along its columns and ours to overwrite. Only for calls without gradients."""
    hooked = has_global_hooks()
    if len(linears) > 1 and not hooked and are_plain(linears) and _are_joined(weights := [x.weight for x in linears]):
        sizes = [weight.shape[0] for weight in weights]
        joined = weights[0].detach().as_strided((sum(sizes), weights[0].shape[1]), weights[0].stride())
        return nn.functional.linear(x, joined).split(sizes, 1)
    # A hook may have kept the output, or given its own.
    return [(linear(x).clone() if hooked or _shows_output(linear) else linear(x)).contiguous() for linear in linears]


def project_in_fp32(x: Tensor, linear: Any) -> Tensor:
    """With no rounding of the result. A module that must be called gives what its own dtype allows."""
    weight = getattr(linear, "weight", None)
    if has_global_hooks() or not are_plain([linear]):
        return linear(x.float() if getattr(weight, "dtype", None) == torch.float32 else x)
    with torch.autocast(x.device.type, enabled=False):
        if x.is_cuda and x.dtype == linear.weight.dtype != torch.float32 and not torch.is_grad_enabled():
            # The same products, without a copy of the weight at every step.
            return torch.mm(x.flatten(0, -2), linear.weight.T, out_dtype=torch.float32).unflatten(0, x.shape[:-1])
        return nn.functional.linear(x.float(), linear.weight.float())


def _shows_output(module: nn.Module) -> bool:
    """A wrapper may hand on what a module within it returned."""
    return any(part._forward_hooks for part in module.modules())


def join_weights(linears: Sequence[Any]) -> None:
    """Moves the weights into one buffer. The parameters stay the same objects, so each still has a single copy."""
    if not are_plain(linears):
        return
    weights = [linear.weight for linear in linears]
    if len({(weight.dtype, weight.device) for weight in weights}) > 1 or weights[0].is_meta or _are_joined(weights):
        return
    if any(weight.is_cpu and weight.is_shared() for weight in weights):
        return  # Other processes would keep the old memory.
    with torch.inference_mode(weights[0].is_inference()):
        parts = torch.cat([weight.detach() for weight in weights]).split([len(weight) for weight in weights])
        for weight, part in zip(weights, parts, strict=True):
            weight.data = part


def stand_alone(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Gives each joined weight in a `state_dict` a storage that covers just its own bytes, without a copy.

    Savers take tensors with one storage for tied weights, and refuse them or keep only the first.
    """
    for name, _ in module.named_parameters(prefix.removesuffix(".")):
        weight = state.get(name)
        if type(weight) is Tensor and weight.device.type in ("cpu", "cuda") and weight.is_contiguous():
            storage, start = weight.untyped_storage(), int(weight.storage_offset()) * weight.itemsize
            if storage.nbytes() > weight.nbytes:
                own = storage[start : start + weight.nbytes]
                state[name] = weight.new_empty(0).set_(own, 0, weight.shape, weight.stride())


def are_plain(linears: Sequence[Any]) -> bool:
    """An adapter, a hook, or a quantised or sharded weight must have its module called."""
    return all(
        type(linear) is nn.Linear
        and type(linear.weight) is nn.Parameter
        and linear.bias is None
        and not customisation(linear)
        for linear in linears
    )


def _are_joined(weights: Sequence[Tensor]) -> bool:
    return (
        all(a.data_ptr() + a.nbytes == b.data_ptr() and a.dtype == b.dtype for a, b in pairwise(weights))
        and all(weight.is_contiguous() for weight in weights)
        and weights[0].untyped_storage().data_ptr() == weights[-1].untyped_storage().data_ptr()
    )
