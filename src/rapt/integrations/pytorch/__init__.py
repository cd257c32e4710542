"""Rapt behind PyTorch's own attention calls. All but the three names below is private."""

from torch.nn.attention import register_flash_attention_impl

from rapt.integrations.pytorch.flash_ops import activate
from rapt.integrations.pytorch.flex import flex_attention
from rapt.integrations.pytorch.sdpa import scaled_dot_product_attention

__all__ = ["flex_attention", "register", "scaled_dot_product_attention"]


def register() -> None:
    """Makes `torch.nn.attention.activate_flash_attention_impl("rapt")` available. By itself it changes no call."""
    register_flash_attention_impl("rapt", register_fn=activate)
