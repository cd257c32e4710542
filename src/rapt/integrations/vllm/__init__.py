"""Rapt as vLLM's attention back end `CUSTOM`. vLLM calls `register` through an entry point, whatever it will select."""


def register() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():  # another plugin may have come first
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.Backend")


def __getattr__(name: str) -> type:
    """vLLM looks `Backend` up as it builds a model. It has one name for plugins, and wants another class for MLA."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rapt.integrations.vllm.releases import check_release

    check_release()
    from vllm.config import get_current_vllm_config_or_none

    from rapt.integrations.vllm.backend import RaptBackend

    config = get_current_vllm_config_or_none()
    if config is None or config.model_config is None or not config.model_config.use_mla:
        return RaptBackend
    from rapt.integrations.vllm.mla import RaptMLABackend

    return RaptMLABackend
