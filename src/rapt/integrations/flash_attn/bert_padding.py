"""`flash_attn.bert_padding`: between a padded batch and its real tokens, packed along one axis."""

import importlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros of `first_axis_dim` rows, with `values` in the rows that `indices` names."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return input.index_select(0, indices), input


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of [batch, tokens, ...] that either mask marks. It waits for the GPU.

    Returns them, their indices in the flattened batch, their offsets, the longest length, and each sequence's count of
    tokens in `attention_mask`.
    """
    used = _check_mask("attention_mask", attention_mask, hidden_states) != 0
    stored = used if unused_mask is None else used | (_check_mask("unused_mask", unused_mask, hidden_states) != 0)
    return *_packed(hidden_states, stored, stored.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, where each row of the mask lists its documents' lengths, then zeros."""
    lengths = _check_mask("attention_mask_in_length", attention_mask_in_length, hidden_states)
    stored = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _packed(hidden_states, stored, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def _check_mask(name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    if mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} has shape {list(mask.shape)}; it must be {list(hidden_states.shape[:2])}: [batch, tokens]"
        )
    return mask


def _packed(hidden_states: Tensor, stored: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = stored.flatten().nonzero().flatten()
    offsets = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, offsets, int(pad(lengths, (1, 0)).max())


def __getattr__(name: str) -> Any:
    """The original imports these from einops, and verl imports them from the original."""
    if name in ("rearrange", "repeat"):
        return getattr(importlib.import_module("einops"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
