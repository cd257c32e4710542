"""The `portable` back end's attention pipeline."""

import torch

from rapt.pipelines import tiled
from rapt.pipelines.pipeline import Pipeline, Rule
from rapt.problem.hardware import Hardware
from rapt.problem.spec import Operands, Problem
from rapt.problem.tiling import Tiling, Tuning, WorkLists, head_chunks, next_power_of_2
from rapt.schedule.lists import queued_order

HAS_TRITON = Rule(lambda _, hardware: hardware.has_triton, "needs Triton, which is not installed")

RULES = (
    Rule(
        lambda _, hardware: hardware.capability >= 80 or hardware.is_amd or hardware.arch == "interpreter",
        "needs an NVIDIA GPU from Ampere on, an AMD GPU, or TRITON_INTERPRET=1, not {hardware.arch}",
    ),
    HAS_TRITON,
)

_SHORTEST = 16  # no matrix product has fewer rows or keys


def _tile_rows(problem: Problem) -> int:
    """Follows the call's form and not its batch, so that a server's steps share one compiled kernel."""
    columns = sum(head_chunks(problem.v_dim))
    if problem.dtype == torch.float32:
        tallest = 32 if max(problem.dim, columns) <= 128 else _SHORTEST
    else:
        tallest = 128 if columns <= 128 and problem.kv_dtype == problem.dtype else 64
    if problem.invariant:  # prefill and decode must share a kernel
        return min(tallest, 64)
    if problem.longest_query == 1 and not problem.ragged_q:
        return min(max(next_power_of_2(problem.group), _SHORTEST), tallest)
    return tallest


def _shared_bytes(problem: Problem, rows: int, keys: int, stages: int) -> int:
    """A bound on the kernel's shared memory. The compilation tests hold it to the truth."""
    k_columns, v_columns = sum(head_chunks(problem.dim)), sum(head_chunks(problem.v_dim))
    size = problem.dtype.itemsize
    pairs = rows * keys * (4 * problem.has_bias + problem.has_mask + (problem.tree_width > 0))
    block = keys * (k_columns + v_columns) * problem.kv_dtype.itemsize + pairs + 8 * keys
    widened = keys * (k_columns + v_columns) * size if problem.kv_dtype != problem.dtype else 0
    return stages * block + widened + rows * (k_columns + keys) * size + 1024


def configure(problem: Problem, hardware: Hardware) -> tiled.Config:
    rows = _tile_rows(problem)
    keys = 32 if problem.dtype == torch.float32 else 64
    stages = 2 if hardware.is_amd else 3
    while _shared_bytes(problem, rows, keys, stages) > hardware.shared_bytes:
        if stages > 2 or (stages > 1 and keys == rows == _SHORTEST):
            stages -= 1
        elif keys > _SHORTEST and 2 * keys >= rows:
            keys //= 2
        elif rows > _SHORTEST:
            rows //= 2
        else:
            break
    accumulator = rows * sum(head_chunks(problem.v_dim))
    warps = 8 if rows == 128 or accumulator > 64 * 256 else 4
    resident = 1 if warps == 8 or not hardware.is_gpu else min(max(hardware.shared_bytes // _shared_bytes(problem, rows, keys, stages), 1), 2)
    tiling = Tiling(rows, keys, hardware.processors * resident, overhead=2, chained=tiled.can_chain(hardware))
    native_fp8 = hardware.capability >= 89 or hardware.arch == "gfx950"
    tuning = Tuning(warps, stages, native_fp8, min(2048 // (warps * resident), 255) if hardware.is_nvidia else None)
    order = None if tiled.needs_plan(problem, tiling) else queued_order(problem, tiling, hardware.l2_bytes)
    return tiled.Config(tiling, tuning, order)


def _launch(problem: Problem, config: tiled.Config, lists: WorkLists | None, operands: Operands) -> None:
    from rapt.kernels.portable import forward

    tiled.launch(forward.launch, problem, config, lists, operands)


FORWARD = Pipeline("portable.forward", RULES, configure, tiled.lay_out, tiled.schedule, _launch)
