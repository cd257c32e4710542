"""`quantize` and FP8 queries: operations of their own, so that other calls and their operators stay as they are."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled

from rapt.ops import registries
from rapt.ops.max_logits import WITH_MAX_LOGITS
from rapt.ops.operation import Diversion, Operation, learnable
from rapt.ops.paged import NO_GRADIENT, PAGED, PagedInputs, paged_call
from rapt.ops.runner import Call
from rapt.ops.unpaged import ATTENTION
from rapt.problem.audit import audit_attention
from rapt.problem.cache import Scale
from rapt.problem.eight_bit import check_fp8_cache, check_mode, with_eight_bits
from rapt.problem.errors import UnsupportedError
from rapt.problem.options import EightBit, Options
from rapt.problem.paged import describe_paged
from rapt.problem.step import Step
from rapt.problem.tensors import COMPUTE_DTYPES, FP8, requires_grad
from rapt.problem.unpaged import Inputs, describe_unpaged
from rapt.runtime.replay.replays import Arguments, Keywords


class EightBitInputs(NamedTuple):
    """`Inputs` less the seed, then `EightBit`."""

    q: Tensor
    k: Tensor | None
    v: Tensor | None
    layout: str
    q_offsets: Tensor | None
    q_lens: Tensor | None
    kv_offsets: Tensor | None
    kv_lens: Tensor | None
    quantize: str | None
    q_scale: Scale | None
    k_scale: Scale | None
    v_scale: Scale | None

    @property
    def plain(self) -> Inputs:
        return Inputs(*self[:8])


class Fp8PagedInputs(NamedTuple):
    """`PagedInputs`, then the queries' scale."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    page_table: Tensor
    kv_lens: Tensor
    q_offsets: Tensor | None
    tree_mask: Tensor | None
    tree_positions: Tensor | None
    causal_flags: Tensor | None
    k_scale: Scale | None
    v_scale: Scale | None
    q_rope: Tensor | None
    q_scale: Scale | None


class _ForwardOnly(Operation):
    def records_gradient(self, arguments: Any, options: Options) -> bool:
        named = [*zip(arguments._fields, arguments, strict=True), *zip(Options._fields, options, strict=True)]
        named += [("a tensor of score_mod", tensor) for tensor in learnable(options.score_mod)]
        for name, value in named if is_grad_enabled() else ():
            if requires_grad(value):
                raise UnsupportedError(
                    f"{name} requires grad, but a call with quantize or FP8 inputs has no backward pass; "
                    "run it under torch.no_grad() or torch.inference_mode(), or detach the tensor"
                )
        return False


def _describe(inputs: EightBitInputs, options: Options) -> Call:
    call = describe_unpaged(inputs.plain, options, (*COMPUTE_DTYPES, FP8))
    call = with_eight_bits(call, EightBit(*inputs[8:]), options.out)
    return Call(
        call.problem,
        call.named_inputs(),
        lambda out, lse: call.operands(out, lse) if out.numel() else None,
        lambda: audit_attention(call.problem, call.lengths),
    )


def _describe_paged(inputs: Fp8PagedInputs, options: Options) -> Call:
    step, asked = Step(*inputs[3:9]), EightBit(None, inputs.q_scale, inputs.k_scale, inputs.v_scale)
    check_fp8_cache(inputs.q, inputs.k_cache)
    call = describe_paged(*inputs[:3], step, options, q_rope=inputs.q_rope, dtypes=(*COMPUTE_DTYPES, FP8))
    return paged_call(with_eight_bits(call, asked, options.out), step)


EIGHT_BIT = _ForwardOnly(
    "eight_bit_attention",
    EightBitInputs,
    _describe,
    registries.FORWARD,
    lambda inputs, options: ATTENTION.allocate(inputs.plain, options),
    cast=lambda inputs: EightBitInputs(*ATTENTION.autocast(inputs.plain)[:8], *inputs[8:]),
)
FP8_PAGED = Operation(
    "fp8_paged_attention", Fp8PagedInputs, _describe_paged, registries.FORWARD, PAGED.allocate, gradient=NO_GRADIENT
)


def _reroute(
    source: Operation, arguments: Arguments, options: Keywords
) -> tuple[Operation, Arguments, Keywords] | None:
    is_fp8 = isinstance(arguments[0], Tensor) and arguments[0].dtype == FP8
    rest = {name: value for name, value in options.items() if name not in EightBit._fields}
    asked = EightBit(*[options.get(name) for name in EightBit._fields])
    if not is_fp8 and all([value is None for value in asked]):
        return None if len(rest) == len(options) else (source, arguments, rest)
    if source is PAGED:
        return FP8_PAGED, (*PagedInputs(*arguments), asked.q_scale), rest
    if source is WITH_MAX_LOGITS:
        raise UnsupportedError("return_max_logits was given with quantize, FP8 inputs or their scales; it takes none")
    check_mode(asked.quantize)
    return EIGHT_BIT, (*arguments[:8], *asked), rest


def add_diversions() -> None:
    for source, keywords in ((ATTENTION, EightBit._fields), (WITH_MAX_LOGITS, EightBit._fields), (PAGED, ("q_scale",))):
        source.diversion = Diversion(keywords, partial(_reroute, source))
