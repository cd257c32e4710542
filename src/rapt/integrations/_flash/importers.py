"""transformers and diffusers remember whether FlashAttention was there. This is the only reach into that memory."""

import importlib
import importlib.metadata
import sys
from typing import Any

# For each package: the flag in diffusers' dispatcher, the module that it imports from, and its names for the functions.
_DIFFUSERS_BACKENDS = {
    "flash_attn": (
        "_CAN_USE_FLASH_ATTN",
        "flash_attn.flash_attn_interface",
        {
            "flash_attn_func": "flash_attn_func",
            "flash_attn_varlen_func": "flash_attn_varlen_func",
            "_wrapped_flash_attn_forward": "_wrapped_flash_attn_forward",
            "_wrapped_flash_attn_backward": "_wrapped_flash_attn_backward",
        },
    ),
    "flash_attn_3": (
        "_CAN_USE_FLASH_ATTN_3",
        "flash_attn_interface",
        {"flash_attn_3_func": "flash_attn_func", "flash_attn_3_varlen_func": "flash_attn_varlen_func"},
    ),
}


def refresh_importers(package: str) -> None:
    """Makes those that have already been imported look for `package` again. It imports neither."""
    if (checks := sys.modules.get("transformers.utils.import_utils")) is not None:
        _refresh_transformers(vars(checks))
    if (checks := sys.modules.get("diffusers.utils.import_utils")) is not None:
        _refresh_diffusers(vars(checks), package)


def _refresh_transformers(checks: dict[str, Any]) -> None:
    if "PACKAGE_DISTRIBUTION_MAPPING" in checks:  # a cached function in later releases
        checks["PACKAGE_DISTRIBUTION_MAPPING"].update(importlib.metadata.packages_distributions())
    for name, check in checks.items():
        if ("flash_attn" in name or "distribution_mapping" in name) and hasattr(check, "cache_clear"):
            check.cache_clear()


def _refresh_diffusers(checks: dict[str, Any], package: str) -> None:
    checks[f"_{package}_available"], checks[f"_{package}_version"] = True, importlib.metadata.version(package)
    if hasattr(checks.get("is_flash_attn_version"), "cache_clear"):
        checks["is_flash_attn_version"].cache_clear()
    if (dispatcher := sys.modules.get("diffusers.models.attention_dispatch")) is not None:
        flag, interface, functions = _DIFFUSERS_BACKENDS[package]
        module = importlib.import_module(interface)
        vars(dispatcher).update({name: getattr(module, own) for name, own in functions.items()}, **{flag: True})
