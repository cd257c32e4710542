"""What all the layers of a paged step share: its tensors, their checks, and the mask function that they stand for."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.problem.cache import check_table
from rapt.problem.errors import UnsupportedError
from rapt.problem.functions.code import Function
from rapt.problem.functions.combined import all_of
from rapt.problem.functions.expression import INPUT_NODES, Node, apply, cast, compare, literal, load, to_function, where
from rapt.problem.options import Options, Scoring, check_options
from rapt.problem.spec import Addressing, Lengths, Window
from rapt.problem.tensors import FLOAT_DTYPES, INDEX_DTYPES, check_shape, check_tensor

_, _BATCH, _, _ROW, _KEY, _SHIFT = INPUT_NODES[:6]


class Step(NamedTuple):
    page_table: Tensor
    kv_lens: Tensor
    q_offsets: Tensor | None = None
    tree_mask: Tensor | None = None
    tree_positions: Tensor | None = None
    causal_flags: Tensor | None = None  # `causal`, where it is a tensor

    @property
    def lengths(self) -> Lengths:
        return Lengths(q_offsets=self.q_offsets, kv_lens=self.kv_lens)


def take_causal_flags(options: Any) -> Tensor | None:
    """Moves a `causal` that is a tensor out of a call's keywords, since the option itself is a flag."""
    causal = options.get("causal", False)
    return options.pop("causal") if type(causal) is not bool and isinstance(causal, Tensor) else None


def check_step(step: Step, options: Options, device: torch.device | None) -> Scoring:
    """Checks as much as can be checked without a layer's tensors."""
    scoring = check_options(options, Addressing.PAGED)
    check_table(step.page_table, step.kv_lens, step.q_offsets, device)
    device = step.page_table.device
    if options.alibi_slopes is not None:
        check_tensor("alibi_slopes", options.alibi_slopes, FLOAT_DTYPES, device)
    if step.causal_flags is not None:
        flags = check_tensor("causal", step.causal_flags, (torch.bool, *INDEX_DTYPES), device)
        check_shape("causal", flags, (step.page_table.shape[0],), "a flag for each request")
    if step.tree_mask is not None:
        return scoring._replace(window=_check_tree(step, options, scoring.window))
    if step.tree_positions is not None:
        raise ValueError("tree_positions was given without a tree_mask; other tokens stand at their rows in the cache")
    return scoring


def _check_tree(step: Step, options: Options, window: Window) -> Window:
    """A tree's token does not stand at the position that its row has in the cache, and these options go by position."""
    device = step.page_table.device
    tree = check_tensor("tree_mask", step.tree_mask, (torch.bool,), device, ("tokens", "new tokens"))
    if step.tree_positions is not None:
        positions = check_tensor("tree_positions", step.tree_positions, INDEX_DTYPES, device)
        check_shape("tree_positions", positions, (tree.shape[0],), "a position for each row of tree_mask")
    if options.alibi_slopes is not None:
        raise UnsupportedError("tree_mask was given with alibi_slopes; it takes no ALiBi")
    if options.has_functions:
        raise UnsupportedError("tree_mask was given with a score_mod or a mask_mod; it takes neither")
    if window.right or (window.left is not None and window.top_left):
        raise UnsupportedError(
            f"tree_mask was given with window={options.window} and align={options.align!r}; "
            "its window must be aligned bottom right, and its right bound 0 or none"
        )
    if window.left is None:
        return window
    if step.tree_positions is None:
        raise UnsupportedError(f"tree_mask was given with window={options.window}; that needs tree_positions too")
    return window._replace(of_tree=True)


def step_mask(step: Step, window: Window, mask_mod: Function | None) -> Function | None:
    """The caller's `mask_mod`, and the parts of the step's mask that differ from request to request."""
    own = []
    if step.causal_flags is not None:
        sees_all = compare("eq", cast(load(step.causal_flags, _BATCH), "i32"), literal(0, "i32"))
        own.append(apply("or", sees_all, compare("le", _KEY, apply("add", _ROW, _SHIFT)), least="bool"))
    if window.of_tree:
        own.append(_in_tree_window(step, window))
    return all_of(mask_mod, *map(to_function, own)) if own else mask_mod


def _in_tree_window(step: Step, window: Window) -> Node:
    assert step.tree_positions is not None and window.left is not None
    start = _BATCH if step.q_offsets is None else load(step.q_offsets, _BATCH)
    draft = apply("sub", _KEY, _SHIFT)
    query, drafted = (load(step.tree_positions, apply("add", start, token)) for token in (_ROW, draft))
    key = where(compare("lt", draft, literal(0, "i32")), _KEY, drafted)
    return compare("le", apply("sub", query, key), window.left)
