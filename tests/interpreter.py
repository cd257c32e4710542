"""Spares Triton's interpreter work that changes no result, which is two thirds of its time on Rapt's kernels."""

import dataclasses
import importlib.metadata

# This reaches into the interpreter's private parts, so any other release is left as it is.
KNOWN_RELEASE = "3.6.0"


def hasten():
    if importlib.metadata.version("triton") != KNOWN_RELEASE:
        return
    import numpy
    from triton.language import standard
    from triton.runtime import interpreter

    # Each integer operation is repeated in int64 to feed an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # A sort is many reductions by xor, which would each run element by element.
    reduce = interpreter.ReduceOps.apply_impl

    def reduce_xor_at_once(self, tensors):
        if self.combine_fn is not standard._xor_combine:
            return reduce(self, tensors)
        data = numpy.bitwise_xor.reduce(tensors[0].handle.data, axis=self.axis, keepdims=self.keep_dims)
        return self.to_tensor(data, tensors[0].dtype)

    interpreter.ReduceOps.apply_impl = reduce_xor_at_once

    # Each call of a jit function patches the whole language anew. Once a module in each launch does the same.
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(fn):
        if fn.__module__ in patched:
            return None
        patched.add(fn.__module__)
        return patch_language(fn)

    def launch_afresh(executor, /, *args, **kwargs):
        patched.clear()
        return launch(executor, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
