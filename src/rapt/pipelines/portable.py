"""The `portable` back end's attention pipeline."""

from typing import NamedTuple

import torch

from rapt.pipelines import tiled
from rapt.pipelines.pipeline import Pipeline, Rule
from rapt.problem.hardware import KIB, Hardware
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
# A short tile is bound by memory and by barriers, so it takes its keys in blocks of this size.
_SHORT_TILE_BLOCK_BYTES = 64 * KIB


class _Blocking(NamedTuple):
    rows: int
    keys: int
    depth: int  # blocks that are loaded ahead


def _widths(problem: Problem) -> tuple[int, int]:
    return sum(head_chunks(problem.dim)), sum(head_chunks(problem.v_dim))


def _key_bytes(problem: Problem) -> int:
    """What is loaded for one key. A latent cache's value comes with the key."""
    k_width, v_width = _widths(problem)
    latent = problem.v_in_k and problem.v_dim == head_chunks(problem.dim)[0] < problem.dim
    return (k_width if latent else k_width + v_width) * problem.kv_dtype.itemsize


def _preferred_blocking(problem: Problem, hardware: Hardware) -> _Blocking:
    """Follows the call's form and not its batch, so that a server's steps share one compiled kernel."""
    k_width, v_width = _widths(problem)
    depth = 1 if hardware.is_amd else 2
    if problem.dtype == torch.float32:
        return _Blocking(32 if max(k_width, v_width) <= 128 else _SHORTEST, 32, depth)
    rows = 128 if v_width <= 128 and problem.kv_dtype == problem.dtype else 64
    if problem.invariant:
        # Prefill and decode must share a kernel. Widening FP8 for a tall tile is too slow for decode.
        rows = 64 if problem.kv_dtype == problem.dtype else 32
    elif problem.longest_query == 1 and not problem.ragged_q:
        rows = min(max(next_power_of_2(problem.group), _SHORTEST), rows)
    if rows >= 64:
        return _Blocking(rows, 64, depth)
    keys = next_power_of_2(_SHORT_TILE_BLOCK_BYTES // (_key_bytes(problem) * 2 // problem.kv_dtype.itemsize))
    return _Blocking(rows, min(max(keys, _SHORTEST), 256), depth)


def _shared_bytes(problem: Problem, hardware: Hardware, blocking: _Blocking) -> int:
    """A bound on the kernel's shared memory. The compilation tests hold it to the truth."""
    rows, keys, depth = blocking
    size = problem.dtype.itemsize
    # Hopper's and later tensor cores read a tall tile's operands in shared memory, which keeps one more buffer busy.
    from_shared = hardware.capability >= 90 and rows >= 64
    pairs = rows * keys * (4 * problem.has_bias + problem.has_mask + (problem.tree_width > 0))
    block = keys * (_key_bytes(problem) + 8) + pairs
    widened = keys * _key_bytes(problem) * size if problem.kv_dtype != problem.dtype and rows >= 64 else 0
    return (depth + from_shared) * block + widened + rows * (_widths(problem)[0] + keys) * size + 2 * KIB


def _fitted_blocking(problem: Problem, hardware: Hardware) -> _Blocking:
    rows, keys, depth = _preferred_blocking(problem, hardware)
    while _shared_bytes(problem, hardware, _Blocking(rows, keys, depth)) > hardware.shared_bytes:
        if keys > 32:
            keys //= 2
        elif depth > 1:
            depth -= 1
        elif keys > _SHORTEST and 2 * keys >= rows:
            keys //= 2
        elif rows > _SHORTEST:
            rows //= 2
        else:
            break
    return _Blocking(rows, keys, depth)


def configure(problem: Problem, hardware: Hardware) -> tiled.Config:
    rows, keys, depth = blocking = _fitted_blocking(problem, hardware)
    warps = 8 if rows == 128 or max(_widths(problem)) > 256 else 4
    fits_twice = 2 * _shared_bytes(problem, hardware, blocking) <= hardware.shared_bytes
    resident = 2 if hardware.is_gpu and warps == 4 and fits_twice else 1
    tiling = Tiling(
        rows,
        keys,
        hardware.processors * resident,
        overhead=2,
        chained=tiled.can_chain(hardware),
        planner_registers=128 if hardware.is_nvidia and resident == 2 else None,
    )
    # Triton shares its stages between the load of a page number and the loads that depend on it.
    stages = 1 + depth * (2 if problem.page_size and hardware.is_nvidia else 1)
    native_fp8 = hardware.capability >= 89 or hardware.arch == "gfx950"
    # No config has over 256 threads an SM, so all may have the most registers; left to itself, ptxas spills earlier.
    registers = 255 if hardware.is_nvidia else None
    order = None if tiled.needs_plan(problem, tiling) else queued_order(problem, tiling, hardware.l2_bytes)
    return tiled.Config(tiling, Tuning(warps, stages, native_fp8, registers), order)


def _launch(problem: Problem, config: tiled.Config, lists: WorkLists | None, operands: Operands) -> None:
    from rapt.kernels.portable import forward

    tiled.launch(forward.launch, problem, config, lists, operands)


FORWARD = Pipeline("portable.forward", RULES, configure, tiled.lay_out, tiled.schedule, _launch)
