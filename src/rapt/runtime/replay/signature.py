"""Reads all that a call's host code can depend on, in as little time as Python allows.

A call's *form* is what a program is never generic in: types, flags, dtypes, devices, ranks and alignments. Its
*numbers* are its sizes, its strides and its int and float arguments. The two together are its *signature*.
"""

from collections.abc import Callable
from enum import Enum
from itertools import chain, count
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from rapt.problem.hardware import stand_ins
from rapt.problem.memory import VECTOR_BYTES

Signature = tuple[tuple[Any, ...], tuple[tuple[Any, ...], ...]]  # the form less its ranks; the numbers in groups
Reading = tuple[Signature, tuple[Tensor, ...], tuple[int, ...]]  # with the tensors and their addresses

_CONSTANTS = (bool, str, torch.dtype, torch.device)
_MOST_READERS = 1024
_readers: dict[tuple[Any, ...], list[Callable[..., Any]]] = {}
_serial = count()

_SOURCE = """
def read(arguments, options):
    {unpack}
    if not ({all_addresses}):
        return None
    residues = ({any_address}) % {vector} and ({residues})
    form = ({serial}, is_grad_enabled(), is_deterministic(), stand_ins[-1] if stand_ins else None, residues, {form})
    return (form, ({numbers})), ({tensors}), ({addresses})
"""


def read(arguments: tuple[Any, ...], options: dict[str, Any]) -> Reading | None:
    """None for an unusual call, such as one with a tensor subclass or with an empty tensor, which has no address."""
    names = (len(arguments), *options)
    try:
        for reader in _readers.get(names, ()):
            if (reading := reader(arguments, options)) is not False:
                return reading
        if (written := _Writer().reader(arguments, options)) is None:
            return None
        if sum(map(len, _readers.values())) >= _MOST_READERS:
            _readers.clear()
        _readers.setdefault(names, []).append(written)
        return written(arguments, options)
    except RuntimeError:  # a sparse or nested tensor, or a wrapper of torch.func's
        return None


def retire_replays() -> None:
    """Has every call traced anew. A signature holds its reader's serial number, so no old one is met again."""
    _readers.clear()


def form_and_numbers(signature: Signature) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    facts, groups = signature
    return (facts, *map(len, groups)), (*chain.from_iterable(groups),)


class _Writer:
    """Writes the reader of one arrangement of types. That gives False for any other."""

    def __init__(self) -> None:
        self._names: dict[str, Any] = {
            "is_grad_enabled": torch.is_grad_enabled,
            "is_deterministic": torch._C._get_deterministic_algorithms,
            "stand_ins": stand_ins,
        }
        self._lines: list[str] = []
        self._form: list[str] = []
        self._numbers: list[str] = []
        self._tensors: list[str] = []

    def reader(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        known = self._unpack("arguments", arguments) and self._unpack("options.values()", [*options.values()])
        if not (known and self._tensors):
            return None
        addresses = [f"{tensor}_at" for tensor in self._tensors]
        source = _SOURCE.format(
            unpack="\n    ".join([*self._lines, *(f"{x}_at = {x}.data_ptr()" for x in self._tensors)]),
            all_addresses=" and ".join(addresses),
            any_address=" | ".join(addresses),
            vector=VECTOR_BYTES,
            residues="".join(f"{address} % {VECTOR_BYTES}, " for address in addresses),
            serial=next(_serial),
            form=", ".join(self._form),
            numbers="".join(f"{number}, " for number in self._numbers),
            tensors="".join(f"{tensor}, " for tensor in self._tensors),
            addresses="".join(f"{address}, " for address in addresses),
        )
        exec(compile(source, "<rapt signature>", "exec"), self._names)
        return self._names["read"]

    def _unpack(self, source: str, values: Any, is_nested: bool = False) -> bool:
        names = [f"a{len(self._lines)}_{position}" for position in range(len(values))]
        if is_nested:
            self._lines.append(f"if len({source}) != {len(values)}: return False")
        self._lines.append(f"[{', '.join(names)}] = {source}")
        # Types count, since 1 equals True and only one of them is a flag.
        self._names |= {f"{name}_type": type(value) for name, value in zip(names, values, strict=True)}
        unlike = [
            f"{name} is not None" if value is None else f"type({name}) is not {name}_type"
            for name, value in zip(names, values, strict=True)
        ]
        self._lines.append(f"if {' or '.join(unlike) or False}: return False")
        return all(map(self._add, names, values))

    def _add(self, name: str, value: Any) -> bool:
        if (kind := type(value)) in (Tensor, Parameter):
            self._tensors.append(name)
            self._form += [f"{name}.dtype, {name}.is_cuda, {name}.get_device(), {name}.requires_grad, {name}.is_neg()"]
            self._numbers += [f"{name}.shape", f"{name}.stride()"]
        elif kind in (int, float):
            self._numbers.append(f"({name},)")
        elif isinstance(value, float):  # NumPy's
            self._numbers.append(f"(float({name}),)")
        elif kind in _CONSTANTS or isinstance(value, Enum):
            self._form.append(name)
        elif kind is not NoneType:
            return isinstance(value, tuple | list) and self._unpack(name, value, is_nested=True)
        return True
