"""How the Hopper kernels turn a product of query and key into a base-2 exponent."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import MaybeNone, Scalar
from rapt.kernels.common.dropout import Dropout, dropout_record
from rapt.kernels.common.softmax import Unit, score_unit
from rapt.problem.spec import Operands, Problem


class Scoring(NamedTuple):
    unit: Unit | MaybeNone  # of what `cap` returns; None with a bias
    factor: Scalar | None  # with a bias: turns what `cap` returns into a natural logit
    tanh_scale: Scalar | None  # scale / softcap, or None
    dropout: Dropout | MaybeNone


def plain_scoring(scale: float, softcap: float | None, dropout: Dropout | None = None) -> Scoring:
    if softcap is None:
        return Scoring(score_unit(scale), None, None, dropout)
    return Scoring(score_unit(softcap), None, scale / softcap, dropout)


def scoring_record(problem: Problem, operands: Operands) -> Scoring:
    scoring = plain_scoring(problem.scale, problem.softcap, dropout_record(problem, operands))
    # Callers hide keys with the least finite bias, which has no base-2 exponent.
    return scoring._replace(unit=None, factor=problem.softcap or problem.scale) if problem.has_bias else scoring


@gluon.jit
def cap(products: gl.tensor, scoring: Scoring) -> gl.tensor:
    if scoring.tanh_scale is not None:
        TANH: gl.constexpr = "tanh.approx.f32 $0, $1;"
        products = gl.inline_asm_elementwise(TANH, "=f,f", [products * scoring.tanh_scale], gl.float32, True, 1)
    return products
