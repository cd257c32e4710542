"""The Hopper backward kernel for head dims above 256, and its launcher.

The three launches write nothing that another reads, so each starts on the SMs that the one before leaves idle.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from rapt.kernels.common.arguments import constants, opaque, view, window_reach
from rapt.kernels.common.lengths import batch_record
from rapt.kernels.common.pdl import launch_options, pdl_launch_dependents, pdl_wait
from rapt.kernels.common.stats import Stats, stats_record
from rapt.kernels.gluon.tma import bounded_descriptor
from rapt.kernels.hopper.backward_d512.config import TILE_ROWS, D512Config, Gradient, chunks_in_registers, extent
from rapt.kernels.hopper.backward_d512.mainloop import Output, mainloop
from rapt.kernels.hopper.backward_d512.producer import make_d512_pipelines, produce_stats, produce_tiles
from rapt.kernels.hopper.backward_d512.softmax import score_steps
from rapt.kernels.hopper.backward_d512.tile_scheduler import Grid, own_tile
from rapt.kernels.hopper.common.scoring import Scoring, scoring_record
from rapt.problem.spec import Operands, Problem
from rapt.runtime.launch import launch_kernel


class D512Traits(NamedTuple):
    """The kernel's compile-time constants."""

    BY_KEYS: gl.constexpr  # the rows are keys, and the columns tokens
    HAS_D_P: gl.constexpr
    DIM: gl.constexpr  # of the gradient
    IN_REGISTERS: gl.constexpr  # resident chunks
    PDL: gl.constexpr


@gluon.jit
def hopper_backward_d512(
    grid: Grid,
    scoring: Scoring,
    stats: Stats,
    output: Output,
    first_resident: tma.tensor_descriptor,
    second_resident: tma.tensor_descriptor | None,
    first: tma.tensor_descriptor,
    second: tma.tensor_descriptor,
    S: D512Traits,
) -> None:
    pipelines = make_d512_pipelines(first.dtype, S)
    pdl_launch_dependents(S)
    tile = own_tile(grid, S)
    resident = (first_resident, second_resident) if S.HAS_D_P else (first_resident,)
    gl.warp_specialize(
        [
            (score_steps, (tile, grid.window, scoring, pipelines, S)),
            (mainloop, (tile, grid.window, output, pipelines, 0, S)),
            (mainloop, (tile, grid.window, output, pipelines, 1, S)),
            (produce_tiles, (tile, pipelines, resident, (first, second), S)),
            (produce_stats, (tile, pipelines.stats, stats, S)),
        ],
        [4, 4, 1, 1],
        [160, 160, 24, 24],
    )
    # Whatever follows waits only for the last launch, so none may end before the one that it overtook.
    if gl.program_id(0) == gl.num_programs(0) - 1:
        pdl_wait(S)


def _tiles_of(operands: Operands, gradient: Gradient) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """The resident tensors, then a step's."""
    assert operands.gradients is not None
    q, k, v, d_out = operands.q, operands.k, operands.v, operands.gradients.out
    return {Gradient.K: (v, k, d_out, q), Gradient.V: (k, None, q, d_out), Gradient.Q: (d_out, q, v, k)}[gradient]


def launch(
    problem: Problem, config: D512Config, operands: Operands, stats: Tensor, gradient: Gradient, target: Tensor
) -> None:
    """Writes one gradient to `target`, which with shares is the first of them."""
    entries, lanes, places, band = extent(problem, config, gradient)
    counts = map(opaque, (entries * lanes, lanes, places, band, config.shares, problem.group))
    has_d_p = gradient is not Gradient.V
    dim, factor = (problem.dim, problem.scale) if has_d_p else (problem.v_dim, 1 / (1 - problem.dropout_p))
    traits = gradient is not Gradient.Q, has_d_p, dim, chunks_in_registers(problem), True
    launch_kernel(
        hopper_backward_d512,
        (entries * lanes * places,),
        Grid(batch_record(problem, operands.lengths), window_reach(problem), *counts),
        scoring_record(problem, operands),
        stats_record(problem, operands, stats),
        Output(view(target), opaque(target.numel() // dim), factor),
        *(
            None if tensor is None else bounded_descriptor(tensor, TILE_ROWS)
            for tensor in _tiles_of(operands, gradient)
        ),
        constants(D512Traits, *traits),
        num_warps=4,
        # The first waits for the preprocess in the usual way, and so the others need not.
        **launch_options(pdl=gradient is not Gradient.K, registers=128),
    )
