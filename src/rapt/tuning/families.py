"""The axes along which each family of calls varies. `variants.py` multiplies them out.

A point on an axis is a name and the fields that it sets in the family's problem. They say what a caller can ask for,
and nothing of what a pipeline or a GPU can do.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from rapt.dispatch.example_inputs import make_operands, make_sparse_operands
from rapt.dispatch.impl import Impl
from rapt.dispatch.tables import DTYPES
from rapt.ops import registries
from rapt.problem.dsv4.formats import FORMATS
from rapt.problem.sparse import SparseProblem
from rapt.problem.spec import Addressing, Problem, Window

Fields = Mapping[str, Any]


class Sample(NamedTuple):
    name: str
    calls: Sequence[str]  # those that have it
    fields: Fields


class Family(NamedTuple):
    impls: Sequence[Impl]
    base: Any  # a problem
    dtypes: Mapping[str, Fields]
    dims: Sequence[tuple[int, int]]  # of keys and of values
    calls: Mapping[str, Fields]
    features: Sequence[Sample]
    make_operands: Callable[[Any, torch.device], Any]


PLAIN = "plain"
EVERYTHING = "everything"

_UNPAGED: dict[str, Fields] = {
    "dense": {},
    "padded": {"ragged_q": True, "ragged_kv": True},
    "varlen": {"addressing": Addressing.VARLEN, "ragged_q": True, "ragged_kv": True},
}
_CACHE = {"addressing": Addressing.PAGED, "page_size": 16, "kv_rows": 3072, "ragged_kv": True}
_PAGED: dict[str, Fields] = {"prefill": _CACHE | {"ragged_q": True}, "decode": _CACHE | {"q_rows": 2}}
_BATCHES, _ALL = ("dense", "padded"), (*_UNPAGED, *_PAGED)
_FP8, _CAPPED = {"kv_dtype": torch.float8_e4m3fn}, {"window": Window(100, 7), "softcap": 30.0}
_TREE_WINDOW = Window(100, 0, of_tree=True)
_EVERY_SCORE = _CAPPED | {"has_alibi": True, "has_bias": True, "has_mask": True}
_LATENT: Fields = {"v_in_k": True, "heads": 128, "kv_heads": 1, "page_size": 64}
_LEARNED = {"has_bias": True, "bias_grad_shape": (2, 8, 512, 512)}

_SHARED_FEATURES = (
    Sample(PLAIN, _ALL, {}),
    Sample("window+softcap", _ALL, _CAPPED),
    Sample("odd-group", _ALL, {"heads": 14}),
    Sample("dropout", (*_UNPAGED,), {"dropout_p": 0.1}),
    Sample("alibi", _ALL, {"has_alibi": True}),
    Sample("mask", _BATCHES, {"has_mask": True}),
    Sample("functions", _ALL, {"has_score_mod": True, "has_mask_mod": True}),
)
COMMON_CALL = Problem(
    Addressing.DENSE, torch.bfloat16, torch.bfloat16, 2, 8, 2, 128, 128, 512, 512, 0.1, Window(None, 0)
)
COMMON_LATENT_CALL = COMMON_CALL._replace(dim=576, v_dim=512, **{**_PAGED["decode"], **_LATENT})
_ATTENTION = Family(
    registries.FORWARD.impls,
    COMMON_CALL,
    {name: {"dtype": dtype, "kv_dtype": dtype} for name, dtype in DTYPES.items()},
    ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512), (576, 512)),
    _UNPAGED | _PAGED,
    (
        *_SHARED_FEATURES,
        Sample("bias", _BATCHES, {"has_bias": True}),
        Sample("tree", ("prefill",), {"tree_width": 64}),
        Sample("tree+window", ("prefill",), {"tree_width": 64, "window": _TREE_WINDOW, "has_mask_mod": True}),
        Sample("invariant", _ALL, {"invariant": True}),
        Sample("max-logits", (*_UNPAGED,), {"has_max_logits": True}),
        Sample("quantize-qk", (*_UNPAGED,), {"quantize": "qk"}),
        Sample("quantize-qkv", (*_UNPAGED,), {"quantize": "qkv"}),
        Sample("fp8-queries", _ALL, _FP8 | {"fp8_queries": True}),
        Sample("latent", (*_PAGED,), _LATENT),
        Sample("fp8-cache", (*_PAGED,), _FP8),
        Sample("e5m2-cache", (*_PAGED,), {"kv_dtype": torch.float8_e5m2}),
        Sample("pages-of-1", (*_PAGED,), {"page_size": 1}),
        Sample("pages-of-48", (*_PAGED,), {"page_size": 48, "softcap": 50.0}),
        Sample("pages-of-256", (*_PAGED,), {"page_size": 256, "heads": 14}),
        Sample(EVERYTHING, _BATCHES, _EVERY_SCORE),
        Sample(EVERYTHING, (*_PAGED,), _FP8 | _CAPPED | {"has_alibi": True, "page_size": 1}),
    ),
    make_operands,
)
_ATTENTION_BACKWARD = _ATTENTION._replace(
    impls=registries.BACKWARD.impls,
    calls=_UNPAGED,
    features=(
        *_SHARED_FEATURES,
        Sample("bias", _BATCHES, _LEARNED),
        Sample("deterministic", _ALL, {"deterministic": True}),
        Sample(EVERYTHING, _BATCHES, _EVERY_SCORE | _LEARNED),
    ),
    make_operands=partial(make_operands, backward=True),
)

_LISTS = {"lists": {}, "ragged-lists": {"ragged": True}}
COMMON_SPARSE_CALL = SparseProblem(torch.bfloat16, 8, 64, 512, 512, rows=4096, longest=640, ragged=False, scale=0.1)
_SPARSE = Family(
    registries.SPARSE.impls,
    COMMON_SPARSE_CALL,
    {name: {"dtype": dtype} for name, dtype in DTYPES.items()},
    ((128, 128), (512, 512), (576, 512)),
    _LISTS,
    (
        Sample(PLAIN, (*_LISTS,), {}),
        Sample("softcap", (*_LISTS,), {"softcap": 30.0}),
        *(Sample("fp8-rows", (*_LISTS,), {"kv_format": name, "dim": form.dim}) for name, form in FORMATS.items()),
    ),
    make_sparse_operands,
)
_SPARSE_BACKWARD = _SPARSE._replace(
    impls=registries.SPARSE_BACKWARD.impls,
    features=(*_SPARSE.features[:2], Sample("deterministic", (*_LISTS,), {"deterministic": True})),
    make_operands=partial(make_sparse_operands, backward=True),
)

FAMILIES = (_ATTENTION, _ATTENTION_BACKWARD, _SPARSE, _SPARSE_BACKWARD)
