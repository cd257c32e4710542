"""Rapt behind PyTorch's own attention calls. All but the four names below is private."""

from typing import Any

from torch.nn.attention import register_flash_attention_impl

from rapt.integrations.pytorch.flash_ops import activate
from rapt.integrations.pytorch.flex import flex_attention
from rapt.integrations.pytorch.sdpa import scaled_dot_product_attention
from rapt.ops.max_logits import WITH_MAX_LOGITS
from rapt.ops.sparse import SPARSE
from rapt.ops.unpaged import ATTENTION

__all__ = ["attention_ops", "flex_attention", "register", "scaled_dot_product_attention"]


def register() -> None:
    """Makes `torch.nn.attention.activate_flash_attention_impl("rapt")` available. By itself it changes no call."""
    register_flash_attention_impl("rapt", register_fn=activate)


def attention_ops() -> list[Any]:
    """The operators to save in selective checkpointing, so that the backward pass does not run attention again.

    The list suits `torch.utils.checkpoint.create_selective_checkpoint_contexts`, or `op in ...` within a policy.
    """
    operators = [operator for operation in (ATTENTION, WITH_MAX_LOGITS, SPARSE) for _, operator in operation.variants]
    return [operator for operator in operators if not operator._schema.is_mutable]
