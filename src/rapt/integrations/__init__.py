"""Ways to run Rapt from code that was written for another library. Each is imported at its first use."""

import importlib
from types import ModuleType

_MODULES = (
    *("diffusers", "flash_attn", "flash_attn_3", "flash_mla", "flashinfer", "megatron", "pytorch"),
    *("sglang", "transformers", "vllm", "vllm_flash_attn"),
)


def __getattr__(name: str) -> ModuleType:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
