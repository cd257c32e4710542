"""The forward kernel's compile-time constants, and its record of rings."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


class FwdTraits(NamedTuple):
    """Head dims are padded with zeros to the widths. Grid axis 1 counts the slices of V_WIDTH columns in V_DIM."""

    DIM: Any
    V_DIM: Any
    K_WIDTH: Any
    K_REST: Any  # more columns of queries and keys, or 0
    V_WIDTH: Any
    PAGE_SIZE: Any
    SHARING: Any  # the tiles' heads that read one KV head: 1, unless the groups were taken apart
    Q_STAGES: Any
    K_STAGES: Any
    V_STAGES: Any
    BIAS_STAGES: Any


class KvPipelines(NamedTuple):
    k: Any  # a ring, `widened`
    v: Any
    bias: Any  # each consumer's block beside the other's; or None


@gluon.jit
def first_value_column(S: gl.constexpr) -> gl.tensor:
    return gl.program_id(1) * S.V_WIDTH if S.V_DIM > S.V_WIDTH else 0
