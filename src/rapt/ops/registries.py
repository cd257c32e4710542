"""Every operation's implementations, best first."""

from collections.abc import Callable
from functools import partial
from typing import Any

from rapt.dispatch import reference, trials
from rapt.dispatch.reference import reference_impl
from rapt.dispatch.registry import Registry
from rapt.kernels.hopper.backward import config as hopper_backward
from rapt.kernels.hopper.backward_d512 import config as hopper_backward_d512
from rapt.kernels.hopper.forward import config as hopper
from rapt.kernels.hopper.mla import config as hopper_mla
from rapt.kernels.hopper.sparse import config as hopper_sparse
from rapt.kernels.hopper.sparse_backward import config as hopper_sparse_backward
from rapt.kernels.hopper.whole_k import config as hopper_whole_k
from rapt.kernels.passes.masks import config as masks
from rapt.kernels.portable.architectures import COMPILES
from rapt.kernels.portable.backward import config as portable_backward
from rapt.kernels.portable.dsv4 import config as dsv4
from rapt.kernels.portable.forward import config as portable
from rapt.kernels.portable.forward import whole_k as portable_whole_k
from rapt.kernels.portable.indexer import config as indexer
from rapt.kernels.portable.indexer.selection import selection_impl
from rapt.kernels.portable.merge import config as merge
from rapt.kernels.portable.plain import plain_impl
from rapt.kernels.portable.sparse import config as portable_sparse
from rapt.kernels.portable.top_k import config as top_k
from rapt.reference.append import append, write_slots
from rapt.reference.backward import differentiate
from rapt.reference.cells import classify
from rapt.reference.dsv4.compress import compress
from rapt.reference.dsv4.fp8_rows import write_fp8_rows
from rapt.reference.dsv4.join import join_lists
from rapt.reference.dsv4.lists import build_lists
from rapt.reference.dsv4.rings import update_states, write_window
from rapt.reference.dsv4.rotary import norm_rope
from rapt.reference.dsv4.translate import translate
from rapt.reference.indexer import indexer_scores
from rapt.reference.merge import merge as merge_parts
from rapt.reference.sparse import attend_sparse, differentiate_sparse
from rapt.reference.top_k import top_k as rank

FORWARD = Registry(
    hopper_whole_k.FORWARD,
    hopper_mla.FORWARD,
    hopper.FORWARD,
    portable_whole_k.FORWARD,
    portable.FORWARD,
    reference.FORWARD,
    make_trial=partial(trials.forward_trial, portable.FORWARD),
)
BACKWARD = Registry(
    hopper_backward_d512.BACKWARD,
    hopper_backward.implementation(
        hopper_backward.Passes(portable_backward.find_remainders, portable_backward.PARAMETERS)
    ),
    portable_backward.BACKWARD,
    reference_impl("backward", differentiate),
    forward=FORWARD,
    make_trial=partial(trials.backward_trial, portable.FORWARD, portable_backward.BACKWARD),
)
SPARSE = Registry(
    hopper_sparse.FORWARD,
    portable_sparse.FORWARD,
    reference_impl("sparse", attend_sparse),
    make_trial=partial(trials.sparse_trial, portable_sparse.FORWARD),
)
SPARSE_BACKWARD = Registry(
    hopper_sparse_backward.BACKWARD,
    portable_sparse.BACKWARD,
    reference_impl("sparse_backward", differentiate_sparse),
    forward=SPARSE,
    make_trial=partial(trials.sparse_backward_trial, portable_sparse.FORWARD, portable_sparse.BACKWARD),
)
CLASSIFY = Registry(masks.CLASSIFY._replace(rules=COMPILES), reference_impl("classify", classify))
MERGE = Registry(merge.MERGE, reference_impl("merge", lambda call, result: merge_parts(call.parts, result)))
SCORES = Registry(indexer.SCORES, reference_impl("indexer", lambda call, results: indexer_scores(call, *results)))
TOP_K = Registry(top_k.TOP_K, reference_impl("top_k", rank))
SELECT_ENTRIES = Registry(*map(selection_impl, SCORES.impls, TOP_K.impls))


def _in_place(name: str, module: str, function: Callable[[Any], None]) -> Registry:
    """The kernel's launcher has the name of the reference's function."""
    return Registry(plain_impl(name, module, function.__name__), reference_impl(name, lambda call, _: function(call)))


APPEND = _in_place("append", "cache.append", append)
WRITE = _in_place("write", "cache.append", write_slots)
TRANSLATE = Registry(dsv4.TRANSLATE, reference_impl("csa_translate_pack", lambda call, _: translate(call)))
WRITE_WINDOW = _in_place("swa_write", "dsv4.rings", write_window)
UPDATE_STATES = _in_place("update_compressor_states", "dsv4.rings", update_states)
BUILD_LISTS = _in_place("build_lists", "dsv4.lists", build_lists)
NORM_ROPE = _in_place("norm_rope", "dsv4.rotary", norm_rope)
COMPRESS = _in_place("compress", "dsv4.compress", compress)
WRITE_ROWS = _in_place("write_rows", "dsv4.fp8_rows", write_fp8_rows)
JOIN_LISTS = Registry(dsv4.JOIN_LISTS, reference_impl("join_lists", lambda call, results: join_lists(call, *results)))
