"""Makes a kernel's place in Triton's cache the same in every process, whatever that launched before."""

from typing import Any

from rapt.runtime.releases import triton_is_before


def settle() -> None:
    """Before 3.8, a function's hash counts a callee's constants only if that callee has been hashed already."""
    if not triton_is_before(3, 8):
        return
    from triton.runtime.jit import DependenciesFinder

    update_hash = DependenciesFinder._update_hash

    def hash_callee_first(finder: Any, callee: Any) -> None:
        if callee.__module__.startswith("rapt."):
            _ = callee.cache_key
        update_hash(finder, callee)

    DependenciesFinder._update_hash = hash_callee_first
