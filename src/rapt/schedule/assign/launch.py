"""Sizes and launches the two kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from rapt.kernels.common.arguments import constants
from rapt.kernels.common.pdl import launch_options
from rapt.problem.arithmetic import ceil_div, next_power_of_2
from rapt.problem.errors import UnsupportedError
from rapt.problem.hardware import Hardware
from rapt.runtime.launch import launch_kernel
from rapt.runtime.workspace import Workspace
from rapt.schedule.assign import bucketing, listing
from rapt.schedule.assign.items import SUMMARY_SIZE, Items
from rapt.schedule.assign.records import AssignProblem, TileAssignment

WARPS = 8
# Listing programs that a processor runs at once. More parts than fit would only make a second wave.
LISTERS_PER_PROCESSOR = 4
MAX_PARTS = 32
# Every bucketing program reads the whole list, so more of them would compete for L2.
MAX_ASSIGNERS = 64
# Items that a bucketing program holds in registers, padding included. A round pays for all, however few it assigns.
ASSIGNED_AT_A_TIME = 2048
# No real limit. Without one, ptxas spills to fit more programs on a processor than there ever are.
ASSIGNER_REGISTERS = 255
# A bucketing program holds every bucket's load. This is more programs than any GPU runs at once, and compiles in 25 s.
MAX_BUCKETS = 16384


class Scratch(NamedTuple):
    items: Items
    places: Tensor
    keys: Tensor


def configure(problem: AssignProblem, hardware: Hardware) -> Hardware:
    """The sizes below follow from the problem and the card alone."""
    if problem.num_buckets > MAX_BUCKETS:
        raise UnsupportedError(f"num_buckets is {problem.num_buckets}; on a GPU it must be at most {MAX_BUCKETS}")
    return hardware


def _assigners_and_buckets(problem: AssignProblem, hardware: Hardware) -> tuple[int, int]:
    """The bucketing programs, and the buckets that each holds, padding included."""
    assigners = min(ceil_div(problem.capacity, bucketing.BLOCK.value), hardware.processors, MAX_ASSIGNERS)
    return assigners, max(next_power_of_2(problem.num_buckets), 32)


def lay_out(problem: AssignProblem, hardware: Hardware, workspace: Workspace) -> Scratch:
    assigners, buckets = _assigners_and_buckets(problem, hardware)
    vectors = (workspace.take(name, (problem.capacity,), torch.int32) for name in Items._fields[1:])
    return Scratch(
        Items(workspace.take("summary", (SUMMARY_SIZE,), torch.int32), *vectors),
        workspace.take("places", (problem.capacity,), torch.int64),
        workspace.take("keys", (assigners * buckets,), torch.int64),
    )


def launch(problem: AssignProblem, hardware: Hardware, scratch: Scratch, result: TileAssignment) -> None:
    parts = min(max(LISTERS_PER_PROCESSOR * hardware.processors // problem.batch, 1), MAX_PARTS)
    assigners, buckets = _assigners_and_buckets(problem, hardware)
    layers = max(ASSIGNED_AT_A_TIME // buckets, 2)
    pdl = hardware.capability >= 90  # the second launch then overlaps the listing
    are_offsets = problem.q.is_offsets, problem.kv.is_offsets
    launch_kernel(
        listing.list_items,
        (problem.batch, parts),
        scratch.items,
        problem.q.values,
        problem.q.values.stride(0),
        problem.kv.values,
        problem.kv.values.stride(0),
        problem.batch,
        problem.max_tokens,
        problem.num_heads,
        problem.num_buckets,
        constants(listing.ListingTraits, problem.tile_size, problem.causal, problem.greedy, *are_offsets, pdl),
        num_warps=WARPS,
        num_stages=1,
        enable_fp_fusion=True,
    )
    launch_kernel(
        bucketing.assign_items,
        (assigners,),
        result,
        *scratch,
        problem.capacity,
        problem.num_buckets,
        constants(bucketing.BucketingTraits, problem.greedy, buckets, layers, pdl),
        # Within one warp, the greedy rule's two reductions a tile need no barrier.
        num_warps=1 if problem.greedy and buckets <= 512 else WARPS,
        num_stages=1,
        **launch_options(pdl, None if hardware.is_amd else ASSIGNER_REGISTERS),
    )
