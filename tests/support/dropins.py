"""What the tests of the FlashAttention and FlashInfer drop-ins share."""

import inspect
from contextlib import contextmanager

import numpy
import pytest
import torch

import rapt

CALLS = ("attention", "varlen_attention", "packed_attention", "paged_attention", "append_kv")


def _each(hold):
    return lambda value: tuple(map(hold, value)) if isinstance(value, tuple) else hold(value)


# The ways in which a caller may hold a number, or a pair of them.
HOLDERS = {
    "tensor": torch.tensor,
    "vectors": _each(lambda value: torch.tensor([value])),
    "array": numpy.array,
    "numpy scalars": _each(lambda value: numpy.array(value)[()]),
}


@contextmanager
def recorded_calls():
    """Yields a list that gathers how each of Rapt's calls would run on an H100. The calls still run here."""
    explanations = []

    def recording(fn):
        def record(*args, **kwargs):
            explanations.append(rapt.explain(fn, *args, target="sm90", **kwargs))
            return fn(*args, **kwargs)

        return record

    with pytest.MonkeyPatch.context() as patch:
        for name in CALLS:
            patch.setattr(rapt, name, recording(getattr(rapt, name)))
        yield explanations


def pipelines_of(fn, *args, **kwargs):
    with recorded_calls() as explanations:
        fn(*args, **kwargs)
    return [explanation.pipeline for explanation in explanations]


def use_fp8_products(monkeypatch, is_hopper):
    """Whatever the device, makes the drop-ins multiply FP8 inputs as they are, or else widen them."""
    monkeypatch.setattr("rapt.integrations._fp8._is_hopper", lambda _: is_hopper)


def signature(fn):
    """As the peer's documentation would spell it, without spaces or annotations."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(fn).parameters.values()]
    return str(inspect.Signature(parameters)).replace(" ", "")[1:-1]


def on_meta(arguments):
    """Nothing can be read back from these."""
    return {name: x.to("meta") if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}
