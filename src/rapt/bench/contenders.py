"""A contender, and Rapt's own entries."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

import rapt
from rapt.bench.cases import FP8_INPUTS
from rapt.bench.inputs import Inputs
from rapt.bench.timing import Call, on_capture_stream
from rapt.dispatch.example_inputs import run as launch
from rapt.ops import registries
from rapt.problem.hardware import device_hardware
from rapt.problem.spec import Addressing

ASSIGNMENT_TILE_SIZE = 128


class Contender(NamedTuple):
    run: Call
    replan: Call | None = None  # what a serving step repeats when its lengths change
    pipeline: str | None = None  # Rapt's only
    # Turns what `run` returns into [..., heads, v_dim]. It is not timed, so a peer pays nothing for its layout.
    unpack: Callable[[Any], Any] = lambda result: result
    plans_on_host: bool = False  # then no graph can capture `replan`
    timed: Call | None = None  # timed in place of `run`, where what is timed cannot be checked as it is


def rapt_forward(inputs: Inputs, pipeline: str | None = None, **modes: Any) -> Contender:
    """The public call; for a paged cache, a plan's `run` and `refresh`."""
    function, arguments, options = inputs.public_call()
    options.update(pipeline=pipeline, **modes)
    chosen = rapt.explain(function, *arguments, **options).pipeline
    if inputs.shape.addressing is not Addressing.PAGED:
        return Contender(partial(function, *arguments, **options), pipeline=chosen)
    plan = rapt.plan_paged(*arguments, **options)
    return Contender(partial(plan.run, inputs.q, inputs.k, inputs.v), plan.refresh, chosen)


def rapt_eight_bit(inputs: Inputs, pipeline: str | None = None) -> Contender:
    """`quantize` is timed with its pass over the inputs. FP8 inputs were rounded beforehand, as the peers' are."""
    if inputs.shape.eight_bit == FP8_INPUTS:
        return rapt_forward(inputs.in_fp8, pipeline)
    return rapt_forward(inputs, pipeline, quantize=inputs.shape.eight_bit)


def rapt_without_lookahead(inputs: Inputs, pipeline: str) -> Contender:
    """A dense call on the pipeline's first tile that asks for no keys ahead, which no public argument selects."""
    call = inputs.attention_call()
    problem, hardware = call.problem, device_hardware(call.device)
    chosen = registries.FORWARD.choose(problem, hardware, pipeline)
    assert chosen.tiles is not None
    tile = next(tile for tile in chosen.tiles.choices(problem, hardware) if tile.lookahead == 0)
    selection = chosen.select(problem, hardware, tile)

    def run() -> torch.Tensor:
        out = inputs.q.new_empty(call.out_shape)
        launch(selection, call.operands(out, None))
        return out

    return Contender(run, pipeline=chosen.name)


Build = Callable[[Inputs], Contender]


def rapt_training(inputs: Inputs, pipeline: str | None = None, **modes: bool) -> Contender:
    """The forward call of a training step, under the name of its backward pipeline."""
    function, arguments, options = inputs.public_call()
    options.update(pipeline=pipeline, **modes)
    chosen = rapt.explain(function, *arguments, **options).backward_pipeline
    return Contender(partial(function, *arguments, **options), pipeline=chosen)


def backward_only(build_forward: Build, inputs: Inputs) -> Contender:
    """Runs the forward once, now. The contender repeats its backward, and returns the leaves' gradients."""
    out_grad, inputs = inputs.out_grad, inputs.with_new_leaves()
    forward = build_forward(inputs)
    out = forward.unpack(forward.run())
    run = partial(torch.autograd.grad, out, tuple(inputs.leaves.values()), out_grad.view(out.shape), retain_graph=True)
    return Contender(run, pipeline=forward.pipeline)


def forward_and_backward(build_forward: Build, inputs: Inputs) -> Contender:
    """The contender runs both passes, and returns the leaves' gradients."""
    out_grad, inputs = inputs.out_grad, inputs.with_new_leaves()
    forward, leaves = build_forward(inputs), tuple(inputs.leaves.values())
    return Contender(
        lambda: torch.autograd.grad(forward.unpack(forward.run()), leaves, out_grad), pipeline=forward.pipeline
    )


def for_capture(build: Build, inputs: Inputs) -> Contender:
    """A leaf and each view of it remember the stream of their first use, which is also why contenders share none."""
    with on_capture_stream(inputs.q.device):
        return build(inputs)


def checked_without_dropout(build: Build, inputs: Inputs) -> Contender:
    """Each library drops other weights, so no one reference fits the call that is timed."""
    dropping = build(inputs)
    plain = build(replace(inputs, shape=replace(inputs.shape, dropout_p=0.0)))
    return plain._replace(timed=dropping.run, pipeline=dropping.pipeline)


def rapt_tile_assignment(inputs: Inputs, policy: Literal["parallel", "greedy"]) -> Contender:
    from rapt.schedule import assign_tiles  # needs Triton

    return Contender(
        partial(
            assign_tiles,
            inputs.q_offsets,
            inputs.kv_offsets,
            max_tokens=len(inputs.q),
            num_heads=inputs.shape.heads,
            tile_size=ASSIGNMENT_TILE_SIZE,
            num_buckets=device_hardware(inputs.q.device).processors,
            causal=inputs.shape.causal,
            policy=policy,
        )
    )
