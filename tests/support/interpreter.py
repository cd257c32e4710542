"""Spares Triton's interpreter work that changes no result, which is most of its time on Rapt's kernels."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import os

# This reaches into the interpreter's private parts, so any other release is left as it is.
KNOWN_RELEASE = "3.6.0"
ACTIVE = os.environ.get("TRITON_INTERPRET") == "1"


def hasten():
    if importlib.metadata.version("triton") != KNOWN_RELEASE:
        return
    from triton.language import core
    from triton.runtime import interpreter

    # Each integer operation is repeated in int64 to feed an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    _use_whole_arrays(core, interpreter)
    _fuse_as_a_gpu_does(interpreter)
    _remember_types(core, interpreter)
    _patch_once_a_launch(core, interpreter)


def _fuse_as_a_gpu_does(interpreter):
    """The one change to results: its own `fma` rounds twice."""

    def fma(builder, x, y, z):
        return interpreter.TensorHandle(
            (x.data.astype("float64") * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
        )

    interpreter.InterpreterBuilder.create_fma = fma


def _use_whole_arrays(core, interpreter):
    import numpy
    from triton.language import standard

    reduce, sort, convert = interpreter.ReduceOps.apply_impl, standard.sort_impl, interpreter._convert_float

    def reduce_xor_at_once(self, tensors):
        if self.combine_fn is not standard._xor_combine:
            return reduce(self, tensors)
        data = numpy.bitwise_xor.reduce(tensors[0].handle.data, axis=self.axis, keepdims=self.keep_dims)
        return self.to_tensor(data, tensors[0].dtype)

    def sort_integers_at_once(x, k=None, dim=None, descending=False):
        if k is not None or dim is not None or not x.dtype.is_int():
            return sort(x, k, dim, descending)
        data = numpy.sort(x.handle.data)[..., :: -1 if descending else 1]
        return core.tensor(interpreter.TensorHandle(data.copy(), x.dtype), x.type)

    def widen_bf16_by_a_shift(data, source, target, rounding):
        if source.is_bf16() and target.is_fp32():
            return data.astype(numpy.uint32) << 16
        return convert(data, source, target, rounding)

    interpreter.ReduceOps.apply_impl = reduce_xor_at_once
    standard.sort_impl, interpreter._convert_float = sort_integers_at_once, widen_bf16_by_a_shift


def _remember_types(core, interpreter):
    """Every operation builds its result's type and shape from nothing. A type's name says all that is in it."""
    make_block, make_tensor, find_dtype = core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, dtypes = {}, {}, {}

    def init_block(self, element_ty, shape):
        key = element_ty.name, *[size.value if isinstance(size, core.constexpr) else size for size in shape]
        if key not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def init_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, handle, type)
            tensors[type.name] = self.shape, self.numel
        self.handle, self.type, self.dtype = handle, type, type.scalar
        self.shape, self.numel = tensors[type.name]

    def numpy_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = find_dtype(type)
        return dtypes[type.name]

    core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype = init_block, init_tensor, numpy_dtype


def _patch_once_a_launch(core, interpreter):
    """Each call of a jit function patches anew the modules of the language that it can see."""
    import triton.language

    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    @functools.cache
    def modules_seen_by(fn):
        return frozenset(value for value in fn.__globals__.values() if value is core or value is triton.language)

    def patch_once(fn):
        if modules_seen_by(fn) in patched:
            return None
        patched.add(modules_seen_by(fn))
        return patch_language(fn)

    def launch_afresh(executor, /, *args, **kwargs):
        patched.clear()
        return launch(executor, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def two_workers(backend):
    """For tests whose subject is not the plan: the planner and the finishing kernel cost a program for each worker."""
    from rapt.problem.hardware import INTERPRETER, standing_in

    interpreted = backend.name == "portable" and backend.device.type == "cpu"
    return standing_in(INTERPRETER._replace(processors=2)) if interpreted and ACTIVE else contextlib.nullcontext()
