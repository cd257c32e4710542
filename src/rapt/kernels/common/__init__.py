"""Jit helpers that both kernel families share.

A helper runs in its caller's dialect, and Gluon cannot create a tensor without a layout, so helpers here never
create one: callers pass in indices and initial state.
"""

from triton.runtime import JITFunction

from rapt.kernels.common import (
    arguments,
    chain,
    dropout,
    interpreter,
    lengths,
    mask,
    numbers,
    results,
    segments,
    softmax,
    stats,
    tiles,
    work,
)


def _settle_cache_keys() -> None:
    """Triton's hash of a function depends on which of its callees were hashed before.

    Hashing the shared ones in a fixed order lets a process reuse the binaries of another that launched the kernels in
    a different order.
    """
    for module in (arguments, chain, dropout, lengths, mask, numbers, results, segments, softmax, stats, tiles, work):
        for function in vars(module).values():
            if isinstance(function, JITFunction):
                _ = function.cache_key


_settle_cache_keys()
interpreter.mend()
