"""The launcher's part: the pass before the kernel, and what the kernel then reads in place of q, k and v."""

from typing import Any, NamedTuple

from torch import Tensor

from rapt.kernels.common.descales import descales
from rapt.kernels.gluon.byte_tiles import byte_descriptor
from rapt.kernels.gluon.tma import descriptor
from rapt.kernels.hopper.common.widths import padded_widths
from rapt.kernels.hopper.forward.eight_bit.params import EightBitParams
from rapt.kernels.passes.quantize import kernel as quantize
from rapt.kernels.passes.quantize import transpose
from rapt.kernels.passes.quantize.layout import quantized_params
from rapt.problem.spec import Operands, Problem
from rapt.problem.tensors import FP8


class Prepared(NamedTuple):
    q: Tensor
    sources: tuple[Any, ...]  # the descriptors of K and V
    params: EightBitParams


def prepare(tiled: Problem, operands: Operands, keys: int) -> Prepared:
    if (scratch := operands.quantized) is None:
        return Prepared(operands.q, (None, None), EightBitParams(None, descales(operands)))
    problem, (width, _, v_width) = tiled._replace(kv_heads=operands.k.shape[2]), padded_widths(tiled)
    if scratch.v is None:
        v_source = descriptor(operands.v, keys)
    else:
        scratch = scratch._replace(v=(values := scratch.v.view(FP8)))
        v_source = byte_descriptor(values, v_width, keys)
    stored = quantized_params(problem, scratch)
    if scratch.q is None or scratch.k is None:
        transpose.launch(problem, operands, stored)
        k_source = byte_descriptor(operands.k.transpose(1, 2), keys, width)
        return Prepared(operands.q, (k_source, v_source), EightBitParams(stored, descales(operands)))
    quantize.launch(problem, operands, stored)
    return Prepared(scratch.q, (byte_descriptor(scratch.k, keys, width), v_source), EightBitParams(stored, None))
