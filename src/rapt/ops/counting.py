"""Gives `FlopCounterMode` Rapt's formulas when a call first meets it, since importing it would slow `import rapt`."""

import sys

from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling


def offer_flop_formulas() -> None:
    if not is_dynamo_compiling() and _len_torch_dispatch_stack() and "torch.utils.flop_counter" in sys.modules:
        from rapt.ops.flops import update_counters

        update_counters()
