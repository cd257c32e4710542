"""The tiles and the scratch of top-k."""

import torch
from torch import Tensor

from rapt.dispatch.impl import Impl
from rapt.kernels.portable.architectures import COMPILES
from rapt.problem.arithmetic import ceil_div, next_power_of_2
from rapt.problem.errors import UnsupportedError
from rapt.problem.hardware import Hardware
from rapt.problem.indexer import TopK, TopKConfig, TopKScratch
from rapt.runtime.workspace import Workspace

# Triton vectorises only rows whose size and stride are multiples of this.
ROW_MULTIPLE = 16


def configure(call: TopK, hardware: Hardware) -> TopKConfig:
    rows, columns = call.scores.shape
    tile, read_block = 16384, 2048
    # The members of k groups must fit a tile, and the kernel keeps two flags for each member in one word.
    group = min(max(tile // next_power_of_2(call.k), 2), 16)
    # All readers are resident at once, so that no second wave trails behind.
    readers = max(min(8 * hardware.processors // max(rows, 1), ceil_div(columns, read_block)), 1)
    threads = 512
    warps = threads // (64 if hardware.is_amd else 32)
    return TopKConfig(tile, 4 * threads, group, warps, threads, readers, read_block, read_warps=4)


def _lay_out(call: TopK, config: TopKConfig, workspace: Workspace) -> TopKScratch:
    tile, _, group, *_ = config
    rows, columns = call.scores.shape
    levels = 0
    while ceil_div(columns, group**levels) > max(tile, call.k):
        levels += 1
    if levels and call.k * group > tile:
        raise UnsupportedError(f"k is {call.k}; for rows of over {tile} scores the kernel needs at most {tile // 2}")
    width = ceil_div(columns, group * ROW_MULTIPLE) * ROW_MULTIPLE
    return TopKScratch(
        workspace.take("maxima", (levels, rows, width), torch.float32),
        workspace.take("words", (rows, tile // group), torch.int32),
    )


def _launch(call: TopK, config: TopKConfig, scratch: TopKScratch, out: Tensor) -> None:
    from rapt.kernels.portable.top_k.kernel import top_k

    top_k(call, config, scratch, out)


TOP_K = Impl("portable.top_k", _launch, rules=COMPILES, configure=configure, lay_out=_lay_out)
