"""Compares each replay with the host code that it stands for, with nothing compiled and nothing launched.

    with dry_h100() as dry:
        rapt.attention(q, k, v)  # CPU tensors; the result holds nothing
    assert dry.replayed and not dry.direct

Every call that Rapt's runner gets is made twice, and must ask for the same kernels, grids, numbers, addresses and
descriptors, and allocate the same results. `mock_cuda` takes over from there, down to the driver's bytes.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from mock_cuda import Allocations
from replays import forget_replays

from rapt.problem import hardware
from rapt.runtime import releases
from rapt.runtime.replay import parameters, program
from rapt.runtime.replay.replays import Replays, Shortcut
from rapt.runtime.replay.symbols import map_leaves
from rapt.tuning.absent import _Driver


class _Kernel:
    """Stands for the binary that Triton would compile for some arguments."""

    module = object()

    def __init__(self, function, arguments, options):
        bound, kinds, rest = function.device_caches["sm90"][-1](*arguments, **options)
        self.name, self.values = function.__name__, list(bound.values())
        self.key = function, repr(kinds), sorted(rest.items())
        self.src = SimpleNamespace(signature=dict(enumerate(kind for kind, _ in kinds)))
        absent = dict.fromkeys(("launch_cooperative_grid", "shared", "global_scratch_size", "profile_scratch_size"), 0)
        self.metadata = SimpleNamespace(**absent, num_ctas=1, tensordesc_meta=[{"some": "encoding"}] * 9)

    def _init_handles(self):
        pass

    def sent(self):
        for kind, value in parameters._leaves(tuple(self.src.signature.values()), self.values):
            if kind.startswith("tensordesc"):
                yield value.base.data_ptr(), list(value.block_shape), *value.shape, *value.strides
                yield from (*value.shape, *value.strides)
            elif kind != "constexpr":
                # PyTorch gives an empty view no address, and a kernel cannot use one.
                yield (value.data_ptr() if value.numel() else None) if kind.startswith("*") else value
        yield from (0, 0)


class Dry:
    def __init__(self):
        self.launches, self.replayed, self.direct, self.traces = [], 0, [], 0

    def run(self, function, *arguments, grid, warmup, **options):
        kernel = _Kernel(function, arguments, options)
        if not warmup and all(grid):
            self.launches.append((kernel.key, (*grid, 1, 1)[:3], list(kernel.sent())))
        return kernel

    def frame(self, calls, formats, address_count, device):
        def send(numbers, addresses, stream):
            def sent(parameter):
                if isinstance(parameter, parameters.TensorMap):
                    extents = [numbers[slot] for slot in (*parameter.shape, *parameter.strides)]
                    return addresses[parameter.base], list(parameter.descriptor.block_shape), *extents
                return (addresses if isinstance(parameter, parameters.Address) else numbers)[parameter.slot]

            self.was_sent = True
            for kernel, grid, own in calls:
                self.launches.append((kernel.key, tuple(numbers[slot] for slot in grid), list(map(sent, own))))

        return SimpleNamespace(send=send)

    def observe(self, call):
        self.launches, self.was_sent = [], False
        with Allocations() as fresh:
            results = call()

        def named(word):
            return (fresh.name(word[0]), *word[1:]) if isinstance(word, tuple) else word and fresh.name(word)

        def described(x):
            if not isinstance(x, torch.Tensor):
                return fresh.name(x) if type(x) is int else None if isinstance(x, Shortcut) else x
            return fresh.name(x.data_ptr()), x.shape, [s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1]

        launches = [(key, grid, list(map(named, words))) for key, grid, words in self.launches]
        return results, launches, map_leaves(described, results)

    def compare(self, replays, arguments, options, call):
        results, launches, outline = self.observe(call)
        if results is None:
            return None
        if not self.was_sent:
            self.direct += [replays._function] * bool(launches)
            return results
        self.replayed += 1
        _, expected, expected_outline = self.observe(lambda: replays._function(arguments, options))
        assert outline == expected_outline
        for (key, grid, words), (right_key, right_grid, right_words) in zip(launches, expected, strict=True):
            assert (key, grid) == (right_key, right_grid)
            pairs = enumerate(zip(words, right_words, strict=True))
            wrong = {place: (word, right) for place, (word, right) in pairs if right is not None and word != right}
            assert not wrong, (wrong, key)
        return results


@contextmanager
def dry_h100():
    from triton.runtime import JITFunction, driver

    dry, h100, is_inside = Dry(), hardware.TARGETS["sm90"]._replace(index=0), []

    def checked(method, whole_call):
        def outermost(self, *given):
            if is_inside:
                return method(self, *given)
            is_inside.append(True)
            try:
                return dry.compare(*whole_call(self, *given), lambda: method(self, *given))
            finally:
                is_inside.clear()

        return outermost

    def learning(shortcut, replays, leading, rest, options):
        shortcut.outline = (
            replays,
            map_leaves(lambda x: ... if isinstance(x, torch.Tensor) else x, (rest, (*options.values(),))),
            (*options,),
        )
        return replays, leading + rest, options

    def resuming(shortcut, leading, tensors, addresses):
        (replays, outline, names), remaining = getattr(shortcut, "outline", (None, ((), ()), ())), iter(tensors)
        rest, values = map_leaves(lambda x: next(remaining) if x is ... else x, outline)
        return replays, leading + rest, dict(zip(names, values, strict=True))

    def counted(*given, trace=Replays._trace):
        dry.traces += 1
        return trace(*given)

    replacements = [
        (driver, "_active", _Driver(h100)),
        (JITFunction, "run", lambda *given, **options: dry.run(*given, **options)),
        (program, "Frame", dry.frame),
        (parameters, "_declared_sizes", lambda *_: None),
        (releases, "RUN_ON_HARDWARE", (releases.triton_release(),)),
        (torch._C, "_cuda_getDevice", lambda: 0),
        (torch._C, "_cuda_getCurrentRawStream", lambda index: 0),
        (Replays, "_trace", counted),
        (Replays, "run", checked(Replays.run, lambda *call: call)),
        (Replays, "replay", checked(Replays.replay, lambda *call: call)),
        (Shortcut, "learn", checked(Shortcut.learn, learning)),
        (Shortcut, "replay", checked(Shortcut.replay, resuming)),
    ]
    with ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(patch.object(owner, name, value, create=True))
        stack.enter_context(hardware.standing_in(h100))
        hardware.stand_ins[-1] = h100
        stack.callback(forget_replays)
        yield dry
