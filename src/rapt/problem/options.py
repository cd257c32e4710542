"""The keyword options that the attention calls share, and the checks that need no shapes."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict, TypeVar, cast, get_args

import torch
from torch import Tensor

from rapt.problem.errors import UnsupportedError
from rapt.problem.scalars import check_choice, check_flag, finite_number, integer, positive_number, wrong_type
from rapt.problem.spec import MAX_ROWS, Addressing, Window
from rapt.problem.tracing import is_symbolic

WindowBounds = tuple[int | None, int | None]
Public = TypeVar("Public", bound=Callable[..., Any])
ALIGNMENTS = ("bottom_right", "top_left")
FUNCTIONS = frozenset(("score_mod", "mask_mod", "block_mask"))


class Options(NamedTuple):
    """As the caller gave them, unchecked."""

    causal: bool | Tensor = False  # a paged call moves a tensor to its `Step`
    window: WindowBounds | None = None
    align: str = "bottom_right"
    scale: float | None = None
    softcap: float | None = None
    bias: Tensor | None = None
    mask: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    dropout_p: float = 0.0
    return_lse: bool = False
    deterministic: bool | None = None
    invariant: bool = False
    out: Tensor | None = None
    workspace: Tensor | None = None
    pipeline: str | None = None
    # Once `ops.functions` has lowered them, two `Function`s and `Cells`.
    score_mod: Any = None
    mask_mod: Any = None
    block_mask: Any = None

    @property
    def has_functions(self) -> bool:
        return not (self.score_mod is None and self.mask_mod is None and self.block_mask is None)

    @property
    def is_deterministic(self) -> bool:
        return torch.are_deterministic_algorithms_enabled() if self.deterministic is None else self.deterministic


class PlanKeywords(TypedDict, total=False):
    """`Options` as keyword arguments, for type checkers: those that all the layers of a step share."""

    causal: bool | Tensor
    window: WindowBounds | None
    align: str
    scale: float | None
    softcap: float | None
    bias: Tensor | None
    mask: Tensor | None
    alibi_slopes: Tensor | None
    dropout_p: float
    deterministic: bool | None
    invariant: bool
    workspace: Tensor | None
    pipeline: str | None
    score_mod: Any
    mask_mod: Any
    block_mask: Any


class Keywords(PlanKeywords, total=False):
    sinks: Tensor | None
    return_lse: bool
    out: Tensor | None


class EightBit(NamedTuple):
    """Options that give a call to an operation of its own: see `ops.eight_bit`."""

    quantize: str | None = None
    q_scale: Tensor | float | None = None
    k_scale: Tensor | float | None = None
    v_scale: Tensor | float | None = None


class PagedKeywords(Keywords, total=False):
    q_scale: Tensor | float | None


class UnpagedKeywords(PagedKeywords, total=False):
    quantize: str | None
    k_scale: Tensor | float | None
    v_scale: Tensor | float | None


def with_options(function: Public) -> Public:
    """Spells out a public call's `**options`, with their defaults, for `help` and `inspect`."""
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()
    taken = get_args(rest.annotation)[0].__annotations__
    known = (option for record in (Options, EightBit) for option in inspect.signature(record).parameters.values())
    options = (option for option in known if option.name in taken)
    parameters = [*own, *(option.replace(kind=option.KEYWORD_ONLY) for option in options)]
    cast(Any, function).__signature__ = signature.replace(parameters=parameters)
    function.__annotations__ |= {parameter.name: parameter.annotation for parameter in parameters[len(own) :]}
    return function


class Scoring(NamedTuple):
    window: Window
    scale: float | None
    softcap: float | None
    dropout_p: float

    def scale_for(self, dim: int) -> float:
        return dim**-0.5 if self.scale is None else self.scale


def check_options(options: Options, addressing: Addressing | None = None) -> Scoring:
    """Checks the options that are not tensors, and refuses those that a given kind of call does not have."""
    check_flag("return_lse", options.return_lse)
    check_flag("invariant", options.invariant)
    if options.deterministic is not None:
        check_flag("deterministic", options.deterministic)
    check_pipeline_name(options.pipeline)
    dropout_p = _dropout(options.dropout_p, addressing)
    if addressing is not None and addressing is not Addressing.DENSE:
        for name, value in (("bias", options.bias), ("mask", options.mask), ("block_mask", options.block_mask)):
            if value is not None:
                raise UnsupportedError(f"{name} was given to a {addressing.value} call; only padded batches take it")
    if options.invariant and dropout_p:
        raise UnsupportedError(f"dropout_p is {dropout_p}, which drops by place in the batch; invariant=True needs 0")
    return Scoring(
        _window(options),
        None if options.scale is None else _moderate("scale", finite_number("scale", options.scale)),
        None if options.softcap is None else _moderate("softcap", positive_number("softcap", options.softcap)),
        dropout_p,
    )


def check_pipeline_name(pipeline: object) -> None:
    if pipeline is not None and not isinstance(pipeline, str):
        raise wrong_type("pipeline", pipeline, "the name of a pipeline or of a back end, or None")


def window_bounds(window: object) -> WindowBounds:
    """(left, right), with None for every way of saying unbounded."""
    if window is None:
        return None, None
    if not isinstance(window, tuple | list):
        raise wrong_type("window", window, "a pair (left, right), or None")
    if len(window) != 2:
        raise ValueError(f"window is {window!r}; it must be a pair (left, right)")
    return _bound("window's left bound", window[0]), _bound("window's right bound", window[1])


def _bound(name: str, value: object) -> int | None:
    if value is None:
        return None
    if is_symbolic(value):  # the real call checks it
        return cast(int, value)
    bound = integer(name, value, least=-1)
    return bound if 0 <= bound <= MAX_ROWS else None


def _window(options: Options) -> Window:
    check_flag("causal", options.causal)
    check_choice("align", options.align, ALIGNMENTS)
    left, right = window_bounds(options.window)
    return Window(left, 0 if options.causal else right, options.align == "top_left")


def _dropout(dropout_p: object, addressing: Addressing | None) -> float:
    probability = finite_number("dropout_p", dropout_p)
    if not 0 <= probability < 1:
        raise ValueError(f"dropout_p is {probability}; it must be at least 0 and below 1")
    if probability > 0 and addressing is Addressing.PAGED:
        raise UnsupportedError(f"dropout_p is {probability}, but a paged call has no dropout; it must be 0")
    return probability


def _moderate(name: str, number: float) -> float:
    """Kernels take the scale, the cap and their quotient as normal float32 numbers."""
    if number != 0 and not 1e-18 <= abs(number) <= 1e18:
        raise ValueError(f"{name} is {number}; its magnitude must be from 1e-18 to 1e18")
    return number
