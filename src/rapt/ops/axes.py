"""Axis names of each operation's tensors, which say how a call can be split among ranks.

The letters are those of layouts, with g for KV heads and a dot for any other axis. A capital may have size 1, and is
then broadcast. Names line up with a tensor's last axes, so "" is a tensor that every rank needs whole.
"""

from collections.abc import Callable
from string import ascii_lowercase
from typing import Any, NamedTuple

from rapt.problem.layouts import LAYOUTS
from rapt.problem.step import Step


class Axes(NamedTuple):
    operands: dict[str, str]  # led by the queries; all must be DTensors, if one is
    others: dict[str, str]  # these may be plain tensors too
    out: str  # the LSE has all but the last
    splits: str  # those along which the call falls into independent parts, the best first


_OPTIONS = {"bias": "BH..", "mask": "BH..", "block_mask": "BH..", "alibi_slopes": "Bh", "sinks": "h"}
_OPTIONS |= dict.fromkeys(("q_scale", "k_scale", "v_scale"), "Bg")


def _unpaged(inputs: Any) -> Axes:
    layout = LAYOUTS[inputs.layout]
    parts = layout.parts[0], *[part.replace("h", "g") for part in layout.parts[1:]]
    lengths = {"q_lens": "b", "kv_lens": "b", "q_offsets": "", "kv_offsets": ""}
    splits = "hb" if "b" in layout.q_format else "h"
    return Axes(dict(zip("qkv", parts, strict=False)), _OPTIONS | lengths, layout.q_format, splits)


def _paged(inputs: Any) -> Axes:
    metadata = dict.fromkeys(Step._fields, "")
    return Axes({"q": "thd", "q_rope": "thd", "k_cache": "..gd", "v_cache": "..gd"}, _OPTIONS | metadata, "thd", "h")


def _sparse(inputs: Any) -> Axes:
    others = _OPTIONS | {"indices": "t.", "offsets": ""}
    return Axes({"q": "thd", "kv": "", "extra_kv": ""}, others, "thd", "ht" if inputs.offsets is None else "h")


def _merge(parts: Any) -> Axes:
    rows = ascii_lowercase[8:][: max(getattr(parts.outs[0], "ndim", 0) - 1, 0)]  # no letter with a meaning of its own
    return Axes({"outs": rows + "d", "lses": rows}, {}, rows + "d", rows)


AXES: dict[str, Callable[[Any], Axes]] = {
    "attention": _unpaged,
    "attention_with_max_logits": _unpaged,
    "paged_attention": _paged,
    "sparse_attention": _sparse,
    "merge": _merge,
}
