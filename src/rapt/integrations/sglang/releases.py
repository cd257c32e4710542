"""All that differs between the releases of SGLang. Its back-end interface is private, and changes even in patches."""

from typing import Any

from rapt.problem.errors import UnsupportedError

SUPPORTED = ("0.5.17", "1.0.1")


def _installed() -> str:
    import sglang

    return sglang.__version__


def _release() -> str:
    return _installed().partition("+")[0].partition(".post")[0]


def is_supported() -> bool:
    return _release() in SUPPORTED


def check_release() -> None:
    if not is_supported():
        raise UnsupportedError(
            f"SGLang {_installed()} is installed, and Rapt's back end supports {' and '.join(SUPPORTED)}; "
            "install one of those, or select another attention back end"
        )


def as_draft_entry(name: str, backend: Any) -> Any:
    """What a builder in EAGLE's tables returns."""
    return backend if _release() == "0.5.17" else (name, backend)


def has_plain_slots(runner: Any) -> bool:
    """Whether `req_to_token` names the pool's own rows. Drafts of 1.0 may borrow their target's window pool."""
    return _release() == "0.5.17" or not (
        runner.runner_ids.is_translating or getattr(runner.token_to_kv_pool, "follows_target_swa_ids", False)
    )


def unsupported_layer_option(layer: Any) -> str | None:
    """Among those that 1.0 added."""
    if _release() == "0.5.17":
        return None
    return next((name for name in ("window_anchor_at_start", "out_dtype") if getattr(layer, name)), None)


def model_config(args: Any) -> Any:
    if _release() == "0.5.17":
        return args.get_model_config()
    from sglang.srt.arg_groups.model_override_base import model_config_of

    return model_config_of(args)


def checks_of_names() -> list[tuple[str, str]]:
    """The checks of a model's back end and of EAGLE's, each with the module whose `resolved_view` it calls."""
    groups = "sglang.srt.arg_groups"
    eagle = f"{groups}.speculative_hook._handle_eagle_family"
    if _release() == "0.5.17":
        module = "sglang.srt.server_args"
        return [(f"{module}.ServerArgs._handle_model_specific_adjustments", module), (eagle, f"{groups}.overrides")]
    module = f"{groups}.model_hook"
    return [(f"{module}.handle_model_specific_adjustments", module), (eagle, f"{groups}.speculative_hook")]
