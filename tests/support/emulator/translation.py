"""Turns Gluon functions into Python functions whose names lead to the emulator."""

import ast
import builtins
import inspect
from functools import cache, partial, wraps
from types import ModuleType, SimpleNamespace

import triton.language as tl
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime.interpreter import GridExecutor, interpreter_builder

from emulator import language
from emulator.machine import Machine


def _with_tensors(value, kinds):
    if isinstance(value, tuple):
        items = (_with_tensors(item, kinds) for item in value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return language.to_tensor(value) if isinstance(value, kinds) else value


def _assigned(value):
    """As in the compiler, a number becomes a tensor when a variable takes it."""
    return _with_tensors(value.value if isinstance(value, tl.constexpr) else value, int | float)


_NAMES = {
    "tl": tl,
    "_assigned": _assigned,
    "range": lambda *bounds: map(language.to_tensor, builtins.range(*bounds)),
    "thread_barrier": language.nothing,
    "fence_async_shared": language.nothing,
    "own_mma_wait": language.warpgroup_mma_wait,
    **{
        name: getattr(language, name)
        for name in ("gl", "mbarrier", "async_copy", "async_load", "tma_store", "warpgroup_mma_init")
    },
    **{name: getattr(language, name) for name in ("tma", "tma_load", "tma_add", "warpgroup_mma", "warpgroup_mma_wait")},
}


class _Assignments(ast.NodeTransformer):
    def visit_Assign(self, node):
        node.value = ast.Call(ast.Name("_assigned", ast.Load()), [node.value], [])
        return node


def _lazily(function):
    return wraps(function)(lambda *args, **kwargs: _translated(function)(*args, **kwargs))


def _emulated(value):
    if isinstance(value, ModuleType) and value.__name__.startswith(("rapt.kernels.hopper.", "rapt.kernels.gluon.")):
        return SimpleNamespace(**{name: _emulated(own) for name, own in vars(value).items()})
    return _lazily(value.fn) if isinstance(value, GluonJITFunction) else value


@cache
def _translated(function):
    lines, first_line = inspect.getsourcelines(function)
    tree = ast.increment_lineno(_Assignments().visit(ast.parse("".join(lines))), first_line - 1)
    tree.body[0].decorator_list = []
    names = {name: _emulated(value) for name, value in function.__globals__.items()}
    defined = {}
    exec(compile(ast.fix_missing_locations(tree), inspect.getfile(function), "exec"), names | _NAMES, defined)
    return defined[function.__name__]


def launch(kernel, *args, grid, warmup, num_warps, **options):
    body = _translated(kernel.fn)

    @wraps(body)
    def program(**arguments):
        machine = language.running.machine = Machine(num_warps, seed=interpreter_builder.grid_idx[0])
        run = partial(body, **{name: _with_tensors(value, float) for name, value in arguments.items()})
        if "warp_specialize" in kernel.src:
            run()
        else:
            machine.run([("the kernel", num_warps, run)])

    program.__signature__ = inspect.signature(body)
    args = [language.Descriptor(arg) if isinstance(arg, TensorDescriptor) else arg for arg in args]
    GridExecutor(program, kernel.arg_names, grid)(*args)
