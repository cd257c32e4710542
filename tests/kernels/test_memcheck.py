"""Every kernel, for compute-sanitizer.

    pytest -m gpu -n 14 tests/kernels/test_memcheck.py    # compiles
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \\
        python -m pytest -m gpu tests/kernels/test_memcheck.py

Every tensor is an allocation of its own, with no guard around it, so that the sanitizer sees its true ends.
"""

import ast
from pathlib import Path

import pytest
from every_kernel import STEPS, launch
from offline import absent_gpu

import rapt

SOURCES = ("kernels/**/*.py", "schedule/**/*.py")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("pipeline", "name"), [pytest.param(*step, marks=[pytest.mark.hopper] * (step[0] == "hopper")) for step in STEPS]
)
def test_kernels_run(pipeline, name):
    assert all(result.isfinite().all() for result in launch("cuda", pipeline, name))


def launched_names(path):
    """Those in `kernel[grid](...)` and in `launch_kernel(kernel, ...)`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript) and node.args:
            yield ast.unparse(node.func.value).rpartition(".")[2]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "launch_kernel":
            yield ast.unparse(node.args[0]).rpartition(".")[2]


@pytest.mark.offline
def test_these_calls_launch_every_kernel():
    with absent_gpu("sm90", wanted=lambda launch: False) as launches:
        for step in STEPS:
            launch("cpu", *step)
    paths = [path for pattern in SOURCES for path in Path(rapt.__file__).parent.glob(pattern)]
    assert {launch.function for launch in launches} == {name for path in paths for name in launched_names(path)}
