"""A model call's batch as one row of packed documents, which the ranks can share whatever its shape."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rapt.distributed.agreement import checksum
from rapt.integrations.transformers import documents, packing
from rapt.problem.audit import _audit_offsets
from rapt.problem.errors import UnsupportedError
from rapt.problem.tensors import FLOAT_DTYPES, INDEX_DTYPES, check_shape, check_tensor

_NO_LABEL = -100
_AXES = ("batch", "tokens")
_CONSUMED = frozenset(
    {
        *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "shift_labels", "ignore_index"),
        *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "num_items_in_batch"),
    }
)


class Row(NamedTuple):
    """The batch's rows end to end, and then padding."""

    tokens: dict[str, Tensor]  # the model's arguments that are [1, tokens, ...]; labels are those of the next token
    offsets: Tensor
    others: dict[str, Any]

    def summary(self) -> str:
        parts = [
            f"{name} {list(x.shape)}" if x.is_floating_point() else f"{name} with {checksum(x)}"
            for name, x in (self.tokens | {"offsets": self.offsets}).items()
        ]
        return f"a batch of {', '.join(parts)}"


def as_row(given: Mapping[str, Any], multiple: int) -> Row:
    """`given` has the model's arguments that are not None. The row's length is a multiple of `multiple`."""
    others = _others(given)
    name, inputs = _inputs(given)
    batch, length = inputs.shape[:2]

    def per_token(name: str) -> Tensor:
        check_tensor(name, given[name], (torch.bool, *INDEX_DTYPES, *FLOAT_DTYPES), inputs.device, _AXES)
        x: Tensor = given[name]
        x = x.expand(batch, -1) if name == "position_ids" and len(x) == 1 else x
        check_shape(name, x, (batch, length), "an entry for each token")
        return x

    def flat(x: Tensor, padding: int = 0) -> Tensor:
        tail = x.new_full((-batch * length % multiple, *x.shape[2:]), padding)
        return torch.cat([x.flatten(0, 1), tail])[None]

    real = inputs.new_ones((batch, length), dtype=torch.bool)
    if "attention_mask" in given:
        real = per_token("attention_mask").bool()
    if "position_ids" in given:
        positions = per_token("position_ids")
    elif (real[:, 1:] & ~real[:, :-1]).any():
        raise ValueError("models differ in how they count left padding, which attention_mask has; pass position_ids")
    else:
        positions = torch.arange(length, device=inputs.device).expand(batch, length)

    tokens = {name: flat(inputs), "position_ids": flat(positions), "attention_mask": flat(real)}
    if "shift_labels" in given or "labels" in given:
        skipped = given.get("ignore_index", _NO_LABEL)
        if "shift_labels" in given:
            labels = per_token("shift_labels")
        else:
            labels = functional.pad(per_token("labels")[:, 1:], (0, 1), value=skipped)
        tokens["labels"] = flat(labels.masked_fill(labels == skipped, _NO_LABEL), _NO_LABEL)
    return Row(tokens, _offsets(given, positions, real), others)


def count_labels(labels: Tensor) -> Tensor:
    return (labels != _NO_LABEL).sum()


def _inputs(given: Mapping[str, Any]) -> tuple[str, Tensor]:
    if ("input_ids" in given) == ("inputs_embeds" in given):
        raise ValueError("pass either input_ids or inputs_embeds")
    if "input_ids" in given:
        name = "input_ids"
        check_tensor(name, given[name], INDEX_DTYPES, None, _AXES)
    else:
        name = "inputs_embeds"
        check_tensor(name, given[name], FLOAT_DTYPES, None, (*_AXES, "hidden"))
    if given[name].numel() == 0:
        raise ValueError(f"{name} is empty")
    return name, given[name]


def _others(given: Mapping[str, Any]) -> dict[str, Any]:
    if "past_key_values" in given or given.get("use_cache"):
        raise UnsupportedError("a context-parallel model keeps no cache; call its ContextParallel's remove() first")
    others = {name: value for name, value in given.items() if name not in _CONSUMED}
    for name, value in others.items():
        if isinstance(value, Tensor) or (name == "logits_to_keep" and value):
            raise UnsupportedError(f"{name} was given, and Rapt cannot share it among the ranks")
    return others | {"use_cache": False}


def _offsets(given: Mapping[str, Any], positions: Tensor, real: Tensor) -> Tensor:
    """Each run of padding is a document too, so no real token sees it."""
    starts = documents.find_starts(positions, real)
    if packing.around_padding(starts, real) is None:
        raise UnsupportedError("attention_mask has padding inside a document; put it before or after")
    offsets = packing.offsets_at(starts | (real != documents.previous(real)))
    if "cu_seq_lens_q" not in given and "cu_seq_lens_k" not in given:
        return offsets
    of_q, of_k = packing.check_pair(given.get("cu_seq_lens_q"), given.get("cu_seq_lens_k"), real.device)
    if not torch.equal(of_q, of_k):
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k differ; without a cache they must be equal")
    _audit_offsets("cu_seq_lens_q", of_q.to("cpu", torch.int64), real.numel(), "tokens of the batch")
    return packing.cut_at_both(offsets, of_q.int())
