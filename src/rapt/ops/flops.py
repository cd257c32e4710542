"""Formulas for `FlopCounterMode`, which follow PyTorch's for SDPA: no mask, window or padding lowers a count.

This imports the counter, which imports Triton. So it is loaded only in a process that has the counter already.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import FlopCounterMode, flop_registry, register_flop_formula

from rapt.ops.eight_bit import EIGHT_BIT, FP8_PAGED
from rapt.ops.max_logits import WITH_MAX_LOGITS
from rapt.ops.operation import Operation
from rapt.ops.paged import PAGED, PagedInputs
from rapt.ops.plan import RUN_OPERATOR, run_arguments
from rapt.ops.schema import Schema
from rapt.ops.sparse import SPARSE
from rapt.ops.unpaged import ATTENTION
from rapt.problem.call import VARLEN
from rapt.problem.layouts import LAYOUTS
from rapt.problem.unpaged import Inputs


class _Work(NamedTuple):
    scores: int
    dim: int
    v_dim: int


def _unpaged(inputs: Inputs) -> _Work:
    layout, tensors = LAYOUTS[inputs.layout], inputs.tensors
    q, v = (dict(zip(layout.parts[place], tensors[place].shape, strict=True)) for place in (0, -1))
    if layout.q_format != VARLEN:
        return _Work(q["b"] * q["s"] * v["s"] * q["h"], q["d"], v["d"])
    q_lens = _lengths(inputs.q_offsets, inputs.q_lens)
    if layout.kv_format != VARLEN:
        pairs = q["t"] * v["s"]
    elif not _has_values(q_lens):  # as if all sequences were equally long
        pairs = q["t"] * v["t"] // max(q_lens.shape[0], 1)
    elif inputs.kv_offsets is None:  # the keys are the queries' own tokens
        pairs = _dot(q_lens, q_lens if inputs.kv_lens is None else inputs.kv_lens)
    else:
        pairs = _dot(q_lens, _lengths(inputs.kv_offsets, inputs.kv_lens))
    return _Work(pairs * q["h"], q["d"], v["d"])


def _paged(inputs: PagedInputs) -> _Work:
    (tokens, heads, _), dim = inputs.q.shape, inputs.k_cache.shape[-1]
    if not _has_values(inputs.kv_lens):  # as if the table were full
        pairs = tokens * inputs.page_table.shape[1] * inputs.k_cache.shape[1]
    elif inputs.q_offsets is None:
        pairs = int(inputs.kv_lens.sum())
    else:
        pairs = _dot(inputs.q_offsets.diff(), inputs.kv_lens)
    return _Work(pairs * heads, dim, inputs.v_cache.shape[-1])


def _sparse(inputs: Any) -> _Work:
    _, heads, dim = inputs.q.shape
    return _Work(inputs.indices.numel() * heads, dim, dim if inputs.v_dim is None else inputs.v_dim)


def _lengths(offsets: Any, lens: Tensor | None) -> Tensor:
    return offsets.diff() if lens is None else lens


def _has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or is_fake(tensor))


def _dot(q_lens: Tensor, kv_lens: Tensor) -> int:
    return sum(rows * keys for rows, keys in zip(q_lens.tolist(), kv_lens.tolist(), strict=True))


def _forward_flops(scores: int, dim: int, v_dim: int) -> int:
    return 2 * scores * (dim + v_dim)


def _forward(work: Callable[[Any], _Work], schema: Schema, *flat: Any, **_: Any) -> int:
    return _forward_flops(*work(schema.lift(flat)[0]))


def _backward(work: Callable[[Any], _Work], schema: Schema, *flat: Any, **_: Any) -> int:
    """S again, dQ and dK are products along dim, and dP and dV along v_dim."""
    scores, dim, v_dim = work(schema.lift(flat)[0].forward)
    return 2 * scores * (3 * dim + 2 * v_dim)


def _planned(*flat: Any, **_: Any) -> int:
    shared, layer = run_arguments(flat)
    return _forward_flops(*_paged(PagedInputs(layer.q, layer.k_cache, layer.v_cache, *shared.step)))


def _register(operation: Operation, formula: Callable[..., int], work: Callable[[Any], _Work]) -> list[Any]:
    for schema, operator in operation.variants:
        register_flop_formula(operator.overloadpacket, get_raw=True)(partial(formula, work, schema))
    return [operator.overloadpacket for _, operator in operation.variants]


register_flop_formula(RUN_OPERATOR.overloadpacket, get_raw=True)(_planned)
_COUNTED = [
    RUN_OPERATOR.overloadpacket,
    *_register(ATTENTION, _forward, _unpaged),
    *_register(ATTENTION.backward, _backward, _unpaged),
    *_register(WITH_MAX_LOGITS, _forward, _unpaged),
    *_register(WITH_MAX_LOGITS.backward, _backward, _unpaged),
    *_register(EIGHT_BIT, _forward, lambda inputs: _unpaged(inputs.plain)),
    *_register(FP8_PAGED, _forward, _paged),
    *_register(SPARSE, _forward, _sparse),
    *_register(SPARSE.backward, _backward, _sparse),
    *_register(PAGED, _forward, _paged),
]


def update_counters() -> None:
    """A counter copies the formulas when it is made, which may have been before this module was loaded."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(counter := getattr(mode, "counter", None), FlopCounterMode):
            for operator in _COUNTED:
                counter.flop_registry.setdefault(operator, flop_registry[operator])
