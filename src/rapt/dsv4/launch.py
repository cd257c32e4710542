"""The layer's own kernels. Each takes a record that the layer has checked, and works in place."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from rapt.dispatch.registry import Registry
from rapt.ops import registries
from rapt.ops.runner import Call, Runner
from rapt.problem.dsv4.records import Compress, Listing, NormRope, RowWrite, StateUpdate, Translate, WindowWrite
from rapt.problem.options import Options


def _describe(record: Any, options: Options) -> Call:
    return Call(record, {"lead": next(leaf for leaf in tree_leaves(record) if isinstance(leaf, Tensor))}, lambda: ())


_REGISTRIES: dict[type, Registry] = {
    Compress: registries.COMPRESS,
    Listing: registries.BUILD_LISTS,
    NormRope: registries.NORM_ROPE,
    RowWrite: registries.WRITE_ROWS,
    StateUpdate: registries.UPDATE_STATES,
    Translate: registries.TRANSLATE,
    WindowWrite: registries.WRITE_WINDOW,
}
_RUNNERS = {record: Runner(record, _describe, registry) for record, registry in _REGISTRIES.items()}


def launch(record: Any, forced: str | None = None) -> None:
    _RUNNERS[type(record)].run(record, {"pipeline": forced})


def beside_attention(backend: str | None) -> str | None:
    """The back end of the other kernels, given attention's. Only attention has Hopper kernels."""
    return "portable" if backend == "hopper" else backend
