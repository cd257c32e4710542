"""The peers' bindings convert whatever holds one number, so their callers pass tensors and NumPy values too."""

from typing import Any

import numpy
import torch
from torch import Tensor

from rapt.problem.errors import UnsupportedError
from rapt.problem.scalars import finite_number, integer, wrong_type


def python_scalar(name: str, value: object) -> Any:
    """The number in a tensor or NumPy value of one element. Anything else is left for the caller's check."""
    if value is None or isinstance(value, (int, float)):
        return value
    if isinstance(value, numpy.generic | numpy.ndarray):
        return value.item() if value.size == 1 else value
    if not isinstance(value, Tensor) or value.numel() != 1:
        return value
    if value.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(f"{name} requires grad, but it is read as a number and would get none; detach it")
    return value.item()


def python_scalars(name: str, values: object) -> Any:
    """A list of numbers from a vector, or from a tuple or list of scalars. Anything else is left as it is."""
    if isinstance(values, (tuple, list)):
        return [python_scalar(name, value) for value in values]
    return values.tolist() if isinstance(values, Tensor | numpy.ndarray) and values.ndim == 1 else values


def number(name: str, value: object) -> float:
    return finite_number(name, python_scalar(name, value))


def count(name: str, value: object, least: int) -> int:
    return integer(name, python_scalar(name, value), least=least)


def flag(name: str, value: object) -> bool:
    """The peers take 0 and 1 too."""
    if value is True or value is False:
        return value
    value = python_scalar(name, value)
    if not isinstance(value, int) or value not in (0, 1):
        raise wrong_type(name, value, "True or False")
    return bool(value)
