"""Rapt as SGLang's attention back end `rapt`. SGLang calls `register` by an entry point, whatever it will select."""

from functools import cache
from typing import Any

from rapt.integrations.sglang.releases import check_release, is_supported

NAME = "rapt"


@cache
def register() -> None:
    from sglang.srt import server_args
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    server_args.add_attention_backend_choices([NAME])
    register_attention_backend(NAME)(create_backend)
    # SGLang would only log an error from here, so it is `create_backend` that names the versions.
    if is_supported():
        from rapt.integrations.sglang.hooks import add_hooks

        server_args.add_deterministic_attention_backend_choices([NAME])
        server_args.add_radix_supported_deterministic_attention_backend_choices([NAME])
        add_hooks()


def create_backend(runner: Any) -> Any:
    check_release()
    from rapt.integrations.sglang.backend import RaptBackend
    from rapt.integrations.sglang.startup import start

    return RaptBackend(runner, start(runner))
