"""The arguments of the 8-bit modes, and the numbers that pass through shared memory beside their tiles."""

from typing import NamedTuple

from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import MaybeNone
from rapt.kernels.common.descales import Descales
from rapt.kernels.passes.quantize.layout import QuantizedParams

# Beside a consumer's queries: each row's factor of its scores; its product with the keys' mean or, with FP8 inputs,
# the factor of its output; and with FP8 weights, up to 128 means of the values.
TERM_WORDS = gl.constexpr(256)
SCORE_FACTOR, SCORE_OFFSET, OUTPUT_FACTOR = gl.constexpr(0), gl.constexpr(1), gl.constexpr(1)
FIRST_MEAN = gl.constexpr(128)
# Beside a block of INT8 keys: their four scales, and that of the block's values.
SCALE_WORDS, VALUE_SCALE = gl.constexpr(8), gl.constexpr(4)


class EightBitParams(NamedTuple):
    stored: QuantizedParams | MaybeNone
    descales: Descales | MaybeNone
