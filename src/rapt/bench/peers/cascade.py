"""A shared prefix arranged by hand: one call over the prefix for all queries, one over the tails, and a merge."""

from typing import Any

import rapt
from rapt.bench.contenders import Contender
from rapt.bench.inputs import Inputs, offsets


def cascade(inputs: Inputs) -> Contender:
    shape, layer, table = inputs.shape, (inputs.q, inputs.k, inputs.v), inputs.page_table
    assert table is not None
    pages, device = shape.shared_keys // shape.page_size, table.device
    prefix = table[:1, :pages], inputs.kv_lens.new_full((1,), shape.shared_keys)
    tails = table[:, pages:].contiguous(), inputs.kv_lens - shape.shared_keys
    plans = (
        rapt.plan_paged(*layer, *prefix, q_offsets=offsets([len(inputs.q)], device), softcap=shape.softcap),
        rapt.plan_paged(*layer, *tails, q_offsets=inputs.paged_q_offsets, **shape.options),
    )

    def run() -> Any:
        parts: Any = [plan.run(*layer, return_lse=True) for plan in plans]
        return rapt.merge(*zip(*parts, strict=True))[0]

    def replan() -> None:
        for plan in plans:
            plan.refresh()

    return Contender(run, replan)
