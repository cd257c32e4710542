"""Every kernel compiles for each supported GPU and fits it. The interpreter accepts much that the compiler does not."""

import calls
import pytest
import torch
from calls import SERVING, Geometry
from offline import absent_gpu

import rapt
from rapt.problem.hardware import TARGETS

pytestmark = pytest.mark.offline

WIDE = Geometry(8, 2, 256, dtype=torch.bfloat16)
PREFILL, DECODE = [(512, 512)] * 2, [(1, 2048)] * 2


def sequences(geometry, lengths=PREFILL):
    return calls.random_sequences(lengths, "cpu", geometry)


def decode(geometry, page_size=16):
    return calls.paged(sequences(geometry, DECODE), page_size, decode=True)


def latent(lengths):
    call = calls.paged(sequences(Geometry(128, 1, 576, dtype=torch.bfloat16), lengths), 64)
    return call.replace(v_cache=call.arguments["k_cache"][..., :512])


def with_every_option(call):
    batch, tokens, heads, _ = call.arguments["q"].shape
    return call.replace(
        window=(100, 7),
        softcap=30.0,
        sinks=torch.zeros(heads),
        alibi_slopes=torch.ones(heads),
        bias=torch.zeros(batch, heads, tokens, tokens),
        mask=torch.ones(tokens, tokens, dtype=torch.bool),
    )


def tree(geometry, width):
    return calls.paged(sequences(geometry, [(width, 2048)])).replace(tree_mask=torch.eye(width, dtype=torch.bool))


CASES = {
    "dense-64": lambda: calls.dense(sequences(calls.DEFAULT)),
    "dense-128": lambda: calls.dense(sequences(SERVING)).replace(causal=True),
    "dense-256": lambda: calls.dense(sequences(WIDE)).replace(causal=True),
    "varlen-options": lambda: calls.varlen(sequences(SERVING), gap=1).replace(
        window=(100, 7), softcap=30.0, sinks=torch.zeros(8)
    ),
    "prefill-128": lambda: calls.paged(sequences(SERVING)).replace(causal=True),
    "prefill-256": lambda: calls.paged(sequences(WIDE), 48).replace(causal=True, softcap=50.0),
    "decode-128": lambda: decode(SERVING),
    "decode-64-group-7": lambda: decode(Geometry(14, 2), 256),
    "tree": lambda: tree(SERVING, 64),
    "invariant": lambda: calls.paged(sequences(SERVING)).replace(causal=True, invariant=True),
    "every-option": lambda: with_every_option(calls.dense(sequences(SERVING), pad=0)),
    "fp32-256": lambda: calls.varlen(sequences(Geometry(dim=256, dtype=torch.float32))).replace(causal=True),
    "fp8": lambda: calls.quantised(decode(SERVING, 1), 0.5, torch.ones(2)),
    "dim-192-128": lambda: calls.varlen(sequences(Geometry(dim=192, v_dim=128))).replace(causal=True),
    "dim-576-512": lambda: calls.dense(sequences(Geometry(2, 1, 576, 512))),
    "latent": lambda: latent(DECODE),
}

# A compilation takes seconds, so each target gets the cases that are hardest on it, and not all of them.
HOPPER_CASES = list(CASES)[: list(CASES).index("every-option")]
PORTABLE_CASES = {
    "sm80": ["dense-128", "decode-128", "fp8"],
    "sm86": ["dense-128", "prefill-256", "every-option", "fp32-256", "dim-576-512", "latent"],
    "sm90": ["dense-256", "decode-128", "tree", "invariant", "every-option", "fp8", "dim-192-128", "latent"],
    "gfx942": ["dense-256", "varlen-options", "decode-128", "fp32-256", "fp8", "dim-576-512", "latent"],
    "gfx950": ["prefill-128", "invariant", "every-option", "fp8", "latent"],
}


def assert_fit(launches, target):
    for launch in launches:
        assert launch.shared_bytes <= TARGETS[target].shared_bytes, launch.name


def assert_sound_hopper_kernel(launch):
    assert "wgmma.mma_async" in launch.kernel.asm["ptx"], launch.name
    assert set(launch.barriers_are_live) == {True}, launch.name
    assert launch.spilled_bytes == 0, launch.name


def attention_kernels(target, backend, call):
    """Compiles all that the call launches, and returns the launches of the back end's own family."""
    with absent_gpu(target) as launches:
        call.fn(**call.arguments, pipeline=backend, return_lse=True)
    assert_fit(launches, target)
    own = [launch for launch in launches if launch.module.startswith(f"rapt.kernels.{backend}.")]
    assert own
    return own


@pytest.mark.parametrize("case", HOPPER_CASES)
def test_hopper_kernels_are_sound(case):
    for launch in attention_kernels("sm90", "hopper", CASES[case]()):
        assert_sound_hopper_kernel(launch)


@pytest.mark.parametrize(("target", "case"), [(target, case) for target, own in PORTABLE_CASES.items() for case in own])
def test_portable_kernels_fit(target, case):
    attention_kernels(target, "portable", CASES[case]())


@pytest.mark.parametrize("target", PORTABLE_CASES)
def test_cache_writes_compile(target):
    plain = calls.paged(sequences(SERVING, [(3, 20)]))
    new = torch.zeros(3, 2, 128, dtype=torch.bfloat16)
    for call in (plain, calls.quantised(plain, 0.5, torch.ones(2))):
        with absent_gpu(target) as launches:
            rapt.append_kv(new, new, **{name: value for name, value in call.arguments.items() if name != "q"})
        assert launches
        assert_fit(launches, target)


@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_only_the_first_grid_axis_passes_65535(backend):
    requests = 65537
    call = decode(SERVING)
    many = {name: call.arguments[name][:1].repeat_interleave(requests, 0) for name in ("q", "page_table", "kv_lens")}
    with absent_gpu("sm90") as launches:
        call.fn(**call.arguments | many, pipeline=backend, return_lse=True)
    assert launches
    assert [launch.name for launch in launches if max(launch.grid[1:], default=0) > 65535] == []
