"""The backward kernels compile for each supported GPU and fit it."""

import calls
import gradients
import pytest
import torch
from calls import SERVING, Geometry
from offline import absent_gpu
from test_offline import CASES as FORWARD_CASES
from test_offline import assert_fit, assert_sound_hopper_kernel, sequences

pytestmark = [pytest.mark.offline, pytest.mark.training]

CASES = FORWARD_CASES | {
    "deterministic": lambda: FORWARD_CASES["dense-128"]().replace(deterministic=True),
    "dropout": lambda: calls.dense(sequences(SERVING)).replace(causal=True, dropout_p=0.1),
    "dim-512": lambda: calls.dense(sequences(Geometry(2, 1, 512))),
}
HOPPER_CASES = ["dense-64", "dense-128", "dense-256", "varlen-options", "deterministic", "dropout"]
# Each target gets the cases that are hardest on it.
PORTABLE_CASES = {
    "sm80": ["dropout"],
    "sm86": ["every-option", "dim-512"],
    "sm90": ["dense-256", "dim-192-128"],
    "gfx942": ["varlen-options", "dim-512"],
    "gfx950": ["deterministic"],
}


def launches_of_both_passes(target, backend, call):
    leaves = gradients.leaves_of(call.arguments)
    with absent_gpu(target) as launches:
        out, lse = call.fn(**call.arguments | leaves, pipeline=backend, return_lse=True)
        forward_count = len(launches)
        torch.autograd.backward((out, lse), (torch.zeros_like(out), torch.zeros_like(lse)))
    assert_fit(launches, target)
    return launches[:forward_count], launches[forward_count:]


@pytest.mark.parametrize("case", HOPPER_CASES)
def test_hopper_kernels_are_sound(case):
    for launches in launches_of_both_passes("sm90", "hopper", CASES[case]()):
        main = [launch for launch in launches if launch.kernel.name.startswith("hopper_")]
        assert main
        for launch in main:
            assert_sound_hopper_kernel(launch)


@pytest.mark.parametrize(("target", "case"), [(target, case) for target, own in PORTABLE_CASES.items() for case in own])
def test_portable_kernels_fit(target, case):
    _, backward = launches_of_both_passes(target, "portable", CASES[case]())
    assert any("tt.dot" in launch.kernel.asm["ttir"] for launch in backward)
