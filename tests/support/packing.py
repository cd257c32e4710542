"""Stores sequences in any of TransformerEngine's layouts, going by the layout's name alone."""

from typing import NamedTuple

import calls
import torch

LAYOUTS = [
    *("sb3hd", "bs3hd", "t3hd", "sbh3d", "bsh3d", "th3d"),
    *("sbhd_sb2hd", "bshd_bs2hd", "thd_t2hd", "sbhd_sbh2d", "bshd_bsh2d", "thd_th2d"),
    *("sbhd_sbhd_sbhd", "bshd_bshd_bshd", "thd_thd_thd"),
    *("sbhd_bshd_bshd", "bshd_sbhd_sbhd", "thd_bshd_bshd", "thd_sbhd_sbhd"),
]


def _format(part):
    return "".join(filter(str.isalpha, part))


def _stored(sequences, axes, pad):
    return calls.varlen(sequences, gap=pad, tail=2) if axes == "thd" else calls.dense(sequences, axes, pad=pad)


class Packed(NamedTuple):
    layout: str
    tensors: list[torch.Tensor]
    metadata: dict
    queries: calls.Call  # all of q, k and v, unstacked, in the queries' format
    keys: calls.Call  # and in the keys' format

    def unstacked(self, grads):
        """dq, dk and dv, from one gradient for each packed tensor."""
        assert [grad.shape for grad in grads] == [tensor.shape for tensor in self.tensors]
        *apart, last = grads
        axis = _stacking_axis(self.layout)
        dq, dk, dv = grads if axis is None else (*apart, *last.unbind(axis))
        return {"q": dq, "k": dk, "v": dv}


def _stacking_axis(layout):
    return next((axis for axis, letter in enumerate(layout.split("_")[-1]) if letter.isdigit()), None)


def pack(sequences, layout, *, pad=None):
    """With `pad`, passes lengths and leaves that many rows of NaN after each sequence."""
    parts = layout.split("_")
    queries, keys = (_stored(sequences, _format(part), pad) for part in (parts[0], parts[-1]))
    tensors = [queries.arguments["q"], keys.arguments["k"], keys.arguments["v"]]
    if len(parts) < 3:
        tensors[len(parts) - 1 :] = [torch.stack(tensors[len(parts) - 1 :], _stacking_axis(layout))]
    metadata = {
        name: value
        for prefix, call in (("q_", queries), ("kv_", keys))
        for name, value in call.arguments.items()
        if name.startswith(prefix)
    }
    return Packed(layout, tensors, metadata, queries, keys)
