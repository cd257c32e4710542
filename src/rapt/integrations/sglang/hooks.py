"""Adds the back end to the lists for which SGLang has no registry. Each hook acts only where it is selected."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from rapt.integrations.sglang import NAME, create_backend, releases

_OPTIONS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
# SGLang names the back ends that have these models' sinks and chunked local attention.
_MODELS = ("GptOssForCausalLM", "Llama4ForCausalLM", "Llama4ForConditionalGeneration")


def add_hooks() -> None:
    def is_listed_model(args: Any) -> bool:
        return releases.model_config(args).hf_config.architectures[0] in _MODELS

    (model_check, model_module), (tree_check, tree_module) = releases.checks_of_names()
    hooks: dict[str, Callable[..., Any]] = {
        "sglang.srt.speculative.draft_utils.DraftBackendFactory._create_backend": _add_draft_backend,
        model_check: partial(_check_as_triton, model_module, is_listed_model),
        tree_check: partial(_check_as_triton, tree_module, lambda args: True),  # of trees of drafts over pages
    }
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)


def _add_draft_backend(
    create: Callable[..., Any], factory: Any, option: str, choices: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """EAGLE has one table of back ends for drafting, and another for extending the draft."""

    def build() -> Any:
        from rapt.integrations.sglang.draft import RaptDraftBackend

        runner = factory.draft_model_runner
        if choices["triton"] == factory._create_triton_decode_backend:
            return releases.as_draft_entry(NAME, RaptDraftBackend(runner, factory.topk, factory.speculative_num_steps))
        return releases.as_draft_entry(NAME, create_backend(runner))

    return create(factory, option, choices | {NAME: build}, *args, **kwargs)


class _AsTriton:
    def __init__(self, options: Any) -> None:
        self._options = options

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._options, name)
        return "triton" if name in _OPTIONS and value == NAME else value


def _check_as_triton(module_name: str, applies: Callable[[Any], bool], check: Callable[[Any], Any], args: Any) -> Any:
    """The list is a local of `check`, and has Triton's back end. So the check reads that name in place of Rapt's."""
    if all(getattr(args, option) != NAME for option in _OPTIONS):
        return check(args)
    module: Any = importlib.import_module(module_name)
    view = module.resolved_view
    module.resolved_view = lambda own: _AsTriton(view(own)) if applies(own) else view(own)
    try:
        return check(args)
    finally:
        module.resolved_view = view
