"""From the benchmark's inputs to the call that the library would make of them."""

from typing import Any

import torch

from rapt.bench.inputs import Inputs
from rapt.problem import unpaged
from rapt.problem.call import VARLEN, AttentionCall
from rapt.problem.options import Options
from rapt.problem.paged import describe_paged
from rapt.problem.spec import Addressing, Lengths


def describe(inputs: Inputs, **more_options: Any) -> AttentionCall:
    shape, tensors = inputs.shape, (inputs.q, inputs.k, inputs.v)
    options = Options(**shape.options, bias=inputs.bias, **more_options)
    with torch.no_grad():
        if inputs.page_table is not None:
            q_offsets = None if shape.is_decode else inputs.q_offsets
            return describe_paged(*tensors, inputs.page_table, inputs.kv_lens, q_offsets, None, options)
        if shape.addressing is Addressing.DENSE:
            return unpaged.describe_unpaged(unpaged.Inputs(*tensors, "bshd"), options)
        lengths = Lengths(q_offsets=inputs.q_offsets, kv_offsets=inputs.kv_offsets)
        return unpaged.describe_unpaged(unpaged.Inputs(*tensors, VARLEN, *lengths), options)
