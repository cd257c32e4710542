"""Which Triton is installed."""

from functools import cache

# The releases under which the Hopper kernels have passed their tests on a GPU.
RUN_ON_HARDWARE = ("3.6.0",)


@cache
def triton_release() -> str | None:
    """Builds of torch install Triton under several names, so the module is asked and not the package index."""
    try:
        import triton
    except ImportError:
        return None
    return str(triton.__version__)


def triton_is_before(major: int, minor: int) -> bool:
    release = triton_release()
    return release is not None and tuple(map(int, release.split(".")[:2])) < (major, minor)
