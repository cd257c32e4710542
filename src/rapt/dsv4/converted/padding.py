"""Reads a call's mask and positions, once for all layers, into where its real tokens are."""

from typing import NamedTuple

import torch
from torch import Tensor

from rapt.problem.errors import UnsupportedError


class Padding(NamedTuple):
    counts: list[int]  # each row's real tokens
    real: Tensor | None  # their numbers in the flattened batch; None if there are no others
    closed_up: Tensor | None  # their numbers once all padding is moved to the right
    precedes_tokens: bool  # whether any padding, of this call or an earlier one, stands before a real token


def read_padding(mask: object, positions: Tensor | None, inputs: Tensor, columns: int, lengths: list[int]) -> Padding:
    """The cache has seen `columns` columns of the batch, which held `lengths` real tokens."""
    batch, width = inputs.shape[:2]
    if mask is None and positions is None and all(length == columns for length in lengths):
        return Padding([width] * batch, None, None, False)
    whole = _read_mask(mask, batch, columns + width)
    if (seen := whole[:, :columns].sum(1).tolist()) != lengths:
        raise UnsupportedError(
            f"attention_mask gives the rows {seen} earlier tokens, but past_key_values holds {lengths}; "
            "it must begin with the mask that they were given with"
        )
    new = whole[:, columns:]
    ranks = new.cumsum(1) - 1
    if positions is not None:
        _check_positions(positions, new, ranks + torch.tensor(lengths, device="cpu")[:, None], columns)
    precedes_tokens = bool((whole[:, 1:] & ~whole[:, :-1]).any())
    if new.all():
        return Padding([width] * batch, None, None, precedes_tokens)
    row, column = new.nonzero().unbind(1)
    real, closed_up = torch.stack((row * width + column, row * width + ranks[new])).to(inputs.device)
    return Padding(new.sum(1).tolist(), real, closed_up, precedes_tokens)


def _read_mask(mask: object, batch: int, columns: int) -> Tensor:
    if mask is None:
        return torch.ones((batch, columns), dtype=torch.bool, device="cpu")
    if not isinstance(mask, Tensor) or mask.shape != (batch, columns):
        came = f"has shape {list(mask.shape)}" if isinstance(mask, Tensor) else f"is a {type(mask).__name__}"
        raise UnsupportedError(
            f"attention_mask {came}; it must be a padding mask of shape {[batch, columns]}, "
            "for the cached tokens and the new ones: the layer decides the rest of what a token sees"
        )
    return mask.cpu() != 0


def _check_positions(positions: Tensor, real: Tensor, counted: Tensor, columns: int) -> None:
    """Entries are cut by a token's count in its row. The model's default, the column, is only a shift of that."""
    if positions.shape not in (real.shape, (1, real.shape[1])):
        raise ValueError(f"position_ids has shape {list(positions.shape)}; it must be {list(real.shape)}, or one row")
    given, by_column = positions.cpu().expand_as(real), torch.arange(columns, columns + real.shape[1], device="cpu")
    wrong = real & (given != counted)
    if wrong.any() and (real & (given != by_column)).any():
        row, column = wrong.nonzero()[0].tolist()
        raise UnsupportedError(
            f"position_ids[{row}, {column}] is {given[row, column]}; it must be {counted[row, column]}, "
            "since positions must count each row's tokens from 0: a row cannot be shifted or hold several sequences"
        )
