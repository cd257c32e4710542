"""Joins each token's lists into one flat list with offsets."""

import torch
from torch import Tensor

from rapt.problem.dsv4.records import ListJoin


def join_lists(call: ListJoin, out: Tensor, offsets: Tensor) -> None:
    lists, used, first_row = [], [], 0
    for indices, lengths, rows in call.parts:
        lists.append(torch.where((indices >= 0) & (indices < rows), indices + first_row, -1))
        places = torch.arange(indices.shape[2], device=out.device).expand(indices.shape)
        used.append(places < (indices.shape[2] if lengths is None else lengths[:, None, None]))
        first_row += rows
    listed, is_used = torch.cat(lists, 2).flatten(), torch.cat(used, 2)
    out.copy_(listed[is_used.flatten().byte().argsort(descending=True, stable=True)])
    offsets[0] = 0
    offsets[1:] = is_used.sum(2).flatten().cumsum(0)
