"""Rapt as SGLang's attention back end `rapt`. SGLang calls `register` through an entry point, whatever it will select."""

from collections.abc import Callable
from functools import cache
from typing import Any

from rapt.integrations.sglang.releases import as_draft_entry, check_release, is_supported

NAME = "rapt"


@cache
def register() -> None:
    from sglang.srt import server_args
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    server_args.add_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_backend)
    # SGLang would only log an error from here, so `_backend` is what names the versions.
    if not is_supported():
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    server_args.add_deterministic_attention_backend_choices([NAME])
    server_args.add_radix_supported_deterministic_attention_backend_choices([NAME])
    factory = "sglang.srt.speculative.draft_utils.DraftBackendFactory._create_backend"
    HookRegistry.register(factory, _add_draft_backend, HookType.AROUND)


def _backend(runner: Any) -> Any:
    check_release()
    from rapt.integrations.sglang.backend import RaptBackend
    from rapt.integrations.sglang.startup import start

    return RaptBackend(runner, start(runner))


def _draft_steps(factory: Any) -> Any:
    from rapt.integrations.sglang.draft import RaptDraftBackend

    return RaptDraftBackend(factory.draft_model_runner, factory.topk, factory.speculative_num_steps)


def _add_draft_backend(
    create: Callable[..., Any], factory: Any, option: str, choices: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """EAGLE's back ends have no registry, but a fixed table for drafting and another for extending the draft."""

    def build() -> Any:
        is_drafting = choices["triton"] == factory._create_triton_decode_backend
        return as_draft_entry(NAME, _draft_steps(factory) if is_drafting else _backend(factory.draft_model_runner))

    return create(factory, option, choices | {NAME: build}, *args, **kwargs)
