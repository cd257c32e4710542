"""Runs a property on drawn cases: the same few every time, or as many as RAPT_TEST_CASES asks for.

    RAPT_TEST_CASES=2000 pytest -m gpu -n 14 tests/ops/test_properties.py

RAPT_TEST_SEED draws other cases.
"""

import math
import os
import zlib

import torch
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st


def case_count(usual, *, share):
    """A test's cases: `usual`, or its share of the number that was asked for."""
    asked = os.environ.get("RAPT_TEST_CASES")
    return math.ceil(int(asked) * share) if asked else usual


def numbers(*edges):
    """One of `edges`, or any integer between them. `st.integers` would also try constants from imported modules."""
    return st.sampled_from(edges) | st.sampled_from(range(min(edges), max(edges) + 1))


def for_all(holds, *strategies, count):
    """Calls `holds` on `count` cases, each under a seed of its own for PyTorch."""
    name = os.environ.get("PYTEST_CURRENT_TEST", "").partition("@")[0] + os.environ.get("RAPT_TEST_SEED", "")

    spent = set()

    @seed(zlib.crc32(name.encode()))
    @settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking takes kernels minutes
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.tuples(*strategies), st.sampled_from(range(1, 2**16)))
    def check(case, torch_seed):
        # Half of what Hypothesis tries is a small change to an earlier case, and keeps its seed.
        assume(torch_seed not in spent)
        torch.manual_seed(torch_seed)
        holds(*case)
        spent.add(torch_seed)

    check()
