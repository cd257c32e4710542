"""Rapt as vLLM's attention back end `CUSTOM`. vLLM calls `register` through an entry point, whatever it will select."""


def register() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from rapt.integrations.vllm.fixed_lists import watch

    if not AttentionBackendEnum.CUSTOM.is_overridden():  # another plugin may have come first
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.Backend")
        watch()


def __getattr__(name: str) -> type:
    """vLLM looks `Backend` up only if it was selected, so only then does the release matter."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rapt.integrations.vllm.releases import check_release

    check_release()
    from rapt.integrations.vllm.selector import Selector

    return Selector
