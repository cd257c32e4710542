"""Switches a model to context parallelism, and back."""

import functools
import inspect
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from rapt.distributed import ring_attention, shard_sequence, ulysses_attention
from rapt.distributed.ranks import Group, ranks_of
from rapt.integrations.transformers import keywords
from rapt.integrations.transformers.context_parallel import layer, limits
from rapt.integrations.transformers.context_parallel.batch import Row, as_row, count_labels
from rapt.problem.errors import UnsupportedError
from rapt.problem.scalars import check_choice
from rapt.problem.tracing import outside_graphs

_IMPLEMENTATION = "rapt_context_parallel"
_METHODS: dict[str, tuple[str, Any]] = {
    "ring": ("striped", functools.partial(ring_attention, order="striped")),
    "ulysses": ("contiguous", ulysses_attention),
}


class ContextParallel:
    """Makes a causal language model share each batch's tokens among the ranks of a group.

    Every rank calls the model with the same whole batch, and gets the results for its own tokens. The mean of the
    ranks' losses is the batch's loss, so gradients are to be averaged, as DDP and FSDP do.

    Args:
        model: It is changed in place, until `remove`.
        method: "ring" or "ulysses".
        group: A process group; the default one if None.

    Attributes:
        order: That of `rapt.distributed.shard_sequence` in which the ranks hold the batch's rows, laid end to end.
    """

    def __init__(self, model: Any, method: str = "ring", *, group: Group = None) -> None:
        check_choice("method", method, tuple(_METHODS))
        ranks_of(group)
        limits.check_model(model)
        self._model, self._group = model, group
        self.order, self._attention = _METHODS[method]
        self._implementation = model.config._attn_implementation
        if self._implementation == _IMPLEMENTATION:
            raise ValueError("model is context-parallel already, or shares its config with one that is")
        AttentionInterface.register(_IMPLEMENTATION, layer.attend)
        AttentionMaskInterface.register(_IMPLEMENTATION, layer.make_mask)
        model.set_attn_implementation(_IMPLEMENTATION)
        if model.config._attn_implementation != _IMPLEMENTATION:
            raise UnsupportedError(f"{type(model).__name__} has attention code of its own, which Rapt cannot replace")

        # Not hooks, which PEFT would miss: it calls `forward` directly.
        self._forward, self._loss = model.forward, model.loss_function
        self._own_forward = vars(model).get("forward")
        self._names = tuple(inspect.signature(type(model).forward).parameters)[1:]
        model.forward = functools.update_wrapper(functools.partial(self._run), self._forward)
        model.loss_function = self._score

    def remove(self) -> None:
        """Gives the model its earlier attention back, as `generate` needs."""
        vars(self._model).pop("forward", None)
        if self._own_forward is not None:
            self._model.forward = self._own_forward
        self._model.loss_function = self._loss
        self._model.set_attn_implementation(self._implementation)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._names, args, strict=False), **kwargs)
        arguments, step = outside_graphs(self._share)({name: x for name, x in given.items() if x is not None})
        layer.CURRENT.step = step
        try:
            output = self._forward(**arguments)
        finally:
            layer.CURRENT.step = None
        name = type(self._model).__name__
        if not step.attended:
            raise UnsupportedError(f"{name} ran other attention than Rapt's, so each rank saw only its own tokens")
        if "labels" in arguments and not step.scored:
            raise UnsupportedError(f"{name} has a loss of its own, which ranks cannot share; pass no labels")
        return output

    def _share(self, given: dict[str, Any]) -> tuple[dict[str, Any], layer.Step]:
        """This rank's arguments for the model."""
        ranks = ranks_of(self._group)

        def check() -> tuple[Row, str]:
            if self._implementation == "rapt" and keywords.registered.invariant:
                raise UnsupportedError("register was given invariant=True, which context-parallel attention lacks")
            row = as_row(given, ranks.size)
            limits.check_positions(self._model, given, row.tokens["position_ids"])
            return row, row.summary()

        row = ranks.agree(given.get("input_ids", given.get("inputs_embeds")), check)
        own = {name: shard_sequence(x, group=self._group, order=self.order) for name, x in row.tokens.items()}
        # With a mask, transformers seeks no documents in the share's positions. A router's loss divides by its sum.
        real = own["attention_mask"]
        own["attention_mask"] = real | ~real.any()
        loss = {}
        if "labels" in own:
            items = given.get("num_items_in_batch", count_labels(row.tokens["labels"]))
            loss = {"shift_labels": own["labels"], "num_items_in_batch": items / ranks.size}
        attention = functools.partial(self._attention, group=self._group, offsets=row.offsets)
        return own | row.others, layer.Step(attention, real.shape[1], loss)

    def _score(self, *args: Any, **kwargs: Any) -> Tensor:
        """The model's `loss_function`. Not every model would hand these arguments on to it."""
        step = layer.current_step()
        step.scored = True
        loss: Tensor = self._loss(*args, **kwargs | step.loss_arguments)
        return loss
