"""Forward hooks on a model that runs Rapt. They read what transformers shows to neither masks nor attention.

A mask function is given no positions and no cache, and many models keep their positions from attention too.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, EncoderDecoderCache, PreTrainedModel
from transformers.utils.import_utils import is_tracing

from rapt.integrations.transformers import coverage, documents, mixing
from rapt.integrations.transformers.calls import CURRENT, ModelCall, current
from rapt.integrations.transformers.step_mask import StepMask

Arguments = dict[str, Any]
_HANDLES = "_rapt_hooks"
_BY_VALUE = ("attention_mask", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k")


@functools.cache
def install() -> None:
    """transformers announces neither a new model nor a change of attention, nor that a cache's rows moved or were
    emptied, so those methods are wrapped.
    """
    for name in ("post_init", "set_attn_implementation"):
        setattr(PreTrainedModel, name, _then_hooked(getattr(PreTrainedModel, name)))
    PreTrainedModel.__init__ = coverage.with_clear_refusals(PreTrainedModel.__init__)  # type: ignore[method-assign]
    for kind in (Cache, EncoderDecoderCache):
        for name, update in documents.CACHE_CHANGES.items():
            setattr(kind, name, _then_recorded(getattr(kind, name), update))


def _then_recorded(method: Callable[..., Any], update: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(self: Cache, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if documents.has_record(self):
            update(self, *args, *kwargs.values())
        return result

    return wrapper


def _then_hooked(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        for model in _models_in(self):
            _update_hooks(model)
        coverage.warn_of_own_attention(self)
        return result

    return wrapper


def _models_in(model: PreTrainedModel) -> list[PreTrainedModel]:
    return [part for part in model.modules() if isinstance(part, PreTrainedModel)]


def _parameters(model: PreTrainedModel) -> tuple[str, ...]:
    return tuple(inspect.signature(type(model).forward).parameters)[1:]


def _update_hooks(model: PreTrainedModel) -> None:
    """Of models that hand positions on to one another, the innermost has the hooks."""
    for handle in vars(model).pop(_HANDLES, ()):
        handle.remove()
    if model.config._attn_implementation != "rapt":
        return
    if any("position_ids" in _parameters(part) for part in _models_in(model)[1:]):
        return
    names = _parameters(model)
    handles = [model.register_forward_pre_hook(functools.partial(_keep_by_value, names), with_kwargs=True)]
    if "position_ids" in names:
        handles.append(
            model.register_forward_pre_hook(functools.partial(_begin, names, mixing.recurs(model)), with_kwargs=True)
        )
        handles.append(model.register_forward_hook(_end, with_kwargs=True, always_call=True))
    setattr(model, _HANDLES, handles)


def _replaced(names: tuple[str, ...], args: Any, kwargs: Arguments, changes: Arguments) -> tuple[Any, Arguments]:
    positional = [changes.get(name, x) for name, x in zip(names, args, strict=False)]
    return (*positional, *args[len(names) :]), {name: changes.get(name, x) for name, x in kwargs.items()}


def _keep_by_value(names: tuple[str, ...], model: Any, args: Any, kwargs: Arguments) -> tuple[Any, Arguments] | None:
    """Checkpointing runs a layer again in the backward pass, by when the caller may have refilled its buffers."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return None
    given = dict(zip(names, args, strict=False)) | kwargs
    return _replaced(names, args, kwargs, {name: _each(given.get(name), _copy) for name in _BY_VALUE})


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    """A model with several kinds of layer also takes a dict of masks."""
    return {kind: change(x) for kind, x in value.items()} if type(value) is dict else change(value)


def _copy(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    if x.requires_grad or 0 not in x.stride():
        return x.clone()
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())].clone().expand(x.shape)


def _begin(
    names: tuple[str, ...], recurs: bool, model: Any, args: Any, kwargs: Arguments
) -> tuple[Any, Arguments] | None:
    given = dict(zip(names, args, strict=False)) | kwargs
    inputs = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    CURRENT.call = None
    # Continuous batching has a description of its own.
    if model.config._attn_implementation != "rapt" or "write_index" in given:
        return None
    if not isinstance(inputs, Tensor) or inputs.ndim < 2 or inputs.numel() == 0:
        return None
    mask = given.get("attention_mask")
    found, record = _read(model, given, inputs, mask)
    if found is not None and (reason := mixing.why_documents_would_mix(model, recurs, given, inputs)):
        documents.refuse(found.starts, f"position_ids starts again within a row, but {reason}")
    call = CURRENT.call = ModelCall(model.config, found, record, given.get("encoder_hidden_states") is not None)
    # A model that does not promise to hand its keywords to attention has to show it. Moshi breaks the promise.
    hands_on = model.is_backend_compatible() and model.config.model_type != "moshi"
    call.separated = hands_on and given.get("cu_seq_lens_q") is not None

    def separated(mask: Any) -> Any:
        """`generate` and multimodal models make the masks before this call."""
        if isinstance(mask, Tensor) and mask.ndim > 2:
            call.separated = True  # the caller has said which pairs meet
        return mask.within(call) if isinstance(mask, StepMask) else mask

    return _replaced(names, args, kwargs, {"attention_mask": _each(mask, separated)})


def _read(
    model: Any, given: Arguments, inputs: Tensor, mask: Any
) -> tuple[documents.Documents | None, documents.Record | None]:
    batch, tokens = inputs.shape[:2]
    cache = given.get("past_key_values") if given.get("cache") is None else given["cache"]
    cache = cache if isinstance(cache, Cache) else None
    if isinstance(mask, dict):
        mask = next(iter([x for x in mask.values() if isinstance(x, StepMask)] or mask.values()), None)
    if isinstance(mask, Tensor) and mask.ndim > 2:
        return None, None if cache is None or torch.compiler.is_compiling() else documents.Record(None, None, None)

    positions = documents.positions_of(given.get("position_ids"), batch, tokens)
    real = None
    if positions is not None:
        positions, real = positions.to(inputs.device), _real(mask, cache, inputs)
    use_cache = getattr(model.config, "use_cache", False) if given.get("use_cache") is None else given["use_cache"]
    if cache is not None or use_cache:
        return documents.with_cache(cache, positions, real, inputs)
    return None if positions is None else documents.without_cache(positions, real), None


def _real(mask: Any, cache: Cache | None, inputs: Tensor) -> Tensor | None:
    """False for the step's padding."""
    real = mask.origin.real if isinstance(mask, StepMask) else None
    if isinstance(mask, Tensor) and mask.ndim == 2:
        tokens = inputs.shape[1]
        if cache is not None and cache.is_compileable:
            real = documents.real_queries(mask, cache.get_seq_length(), tokens)
        else:
            real = mask[:, -tokens:]
    return real.to(inputs.device, torch.bool) if real is not None and real.shape == inputs.shape[:2] else None


def _end(model: Any, args: Any, kwargs: Arguments, output: Any) -> None:
    call, CURRENT.call = current(), None
    if call is None or output is None:
        return
    if call.documents is not None and not call.separated:
        starts, cached = call.documents
        offsets = (
            ", or pass cu_seq_lens_q and cu_seq_lens_k"
            if kwargs.get("cu_seq_lens_q") is None
            else ", since cu_seq_lens_q does not reach its attention either"
        )
        documents.refuse(
            starts if cached is None or is_tracing(starts) else torch.ones_like(starts),
            f"position_ids starts again within a row, but {type(model).__name__} makes no mask by which Rapt could "
            f"keep its documents apart; give each document a row of its own{offsets}",
        )
    if call.record is not None:
        results = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else ()
        for result in (*results, *args, *kwargs.values()):
            if isinstance(result, Cache):
                documents.remember(result, call.record)
