"""Checks of the arguments that are plain Python values."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from rapt.problem.tracing import is_symbolic, is_traced_size

# Kernels take their scalars as fp32.
FP32_MAX = torch.finfo(torch.float32).max
FP32_TINY = torch.finfo(torch.float32).tiny
_INTEGERS = (int, Integral, torch.SymInt)
_NUMBERS = (float, int, Real, torch.SymFloat, torch.SymInt)


def wrong_type(name: str, value: object, needed: str) -> TypeError:
    if value is None or isinstance(value, bool | int | float | str):
        return TypeError(f"{name} is {value!r}; it must be {needed}")
    kind = type(value)
    package = "numpy." if kind.__module__ == "numpy" else ""  # its bool has the name of Python's
    return TypeError(f"{name} is of type {package}{kind.__name__}; it must be {needed}")


def check_flag(name: str, value: object) -> None:
    if value is not True and value is not False:
        raise wrong_type(name, value, "True or False")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str):
        raise wrong_type(name, value, f"one of {', '.join(map(repr, choices))}")
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}")


def _is_plain(value: object, kind: type) -> bool:
    """A replay's symbol answers by `__class__`, which Dynamo in torch 2.16 cannot read of a folded constant."""
    return isinstance(value, kind) if is_dynamo_compiling() else value.__class__ is kind


def integer(name: str, value: Any, *, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not (isinstance(value, _INTEGERS) or is_traced_size(value, whole=True)):
        raise wrong_type(name, value, "an integer")
    number = value if _is_plain(value, int) else int(value)  # converting would tie a replay to this value
    if number < least:
        raise ValueError(f"{name} is {value}; it must be at least {least}")
    if most is not None and number > most:
        raise ValueError(f"{name} is {value}; it must be at most {most}")
    return number


def integer_or_symbol(name: str, value: Any, *, least: int, most: int | None = None) -> int:
    """For an operator's argument. A symbol is left for the real call to check, so that it stays dynamic."""
    return value if is_symbolic(value) else integer(name, value, least=least, most=most)


def finite_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not (isinstance(value, _NUMBERS) or is_traced_size(value, whole=False)):
        raise wrong_type(name, value, "a Python number")
    try:
        number = value if _is_plain(value, float) else float(value)
    except OverflowError:
        number = math.inf
    if not abs(number) <= FP32_MAX:
        raise ValueError(f"{name} is {number}; it must be finite in float32")
    return number


def positive_number(name: str, value: object) -> float:
    number = finite_number(name, value)
    if number < FP32_TINY:
        raise ValueError(f"{name} is {number}; it must be positive in float32")
    return number
