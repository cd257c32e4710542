"""How the Hopper kernels turn a product of query and key into a base-2 exponent."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import MaybeNone, Scalar
from rapt.kernels.common.dropout import Dropout, dropout_record
from rapt.kernels.common.functions import Lowered, lowered
from rapt.kernels.common.softmax import Unit, score_unit
from rapt.kernels.hopper.common.mask_bits import Masks, masks_record
from rapt.problem.functions.columns import by_offsets
from rapt.problem.functions.combined import after_alibi
from rapt.problem.functions.derivative import derivative
from rapt.problem.spec import Operands, Problem


class Scoring(NamedTuple):
    unit: Unit | MaybeNone  # of what `cap` returns; None with a bias or a score function
    factor: Scalar | None  # with those: turns what `cap` returns into a natural logit
    tanh_scale: Scalar | None  # scale / softcap, or None
    dropout: Dropout | MaybeNone
    masks: Masks | MaybeNone = None
    score_mod: Lowered | MaybeNone = None  # with ALiBi; in a forward pass, `by_offsets`
    derivative: Lowered | MaybeNone = None  # of that, in a backward pass


def plain_scoring(scale: float, softcap: float | None, dropout: Dropout | None = None) -> Scoring:
    if softcap is None:
        return Scoring(score_unit(scale), None, None, dropout)
    return Scoring(score_unit(softcap), None, scale / softcap, dropout)


def scoring_record(problem: Problem, operands: Operands) -> Scoring:
    scoring = plain_scoring(problem.scale, problem.softcap, dropout_record(problem, operands))
    scoring = scoring._replace(masks=masks_record(problem, operands))
    if score_mod := after_alibi(operands.alibi_slopes, operands.score_mod):
        if operands.gradients is None:
            scoring = scoring._replace(score_mod=lowered(*by_offsets(score_mod)))
        else:
            scoring = scoring._replace(score_mod=lowered(score_mod), derivative=lowered(derivative(score_mod)))
    if problem.has_bias or score_mod:  # callers hide keys with the least finite logit, which has no base-2 exponent
        return scoring._replace(unit=None, factor=problem.softcap or problem.scale)
    return scoring


@gluon.jit
def cap(products: gl.tensor, scoring: Scoring) -> gl.tensor:
    if scoring.tanh_scale is not None:
        TANH: gl.constexpr = "tanh.approx.f32 $0, $1;"
        products = gl.inline_asm_elementwise(TANH, "=f,f", [products * scoring.tanh_scale], gl.float32, True, 1)
    return products
