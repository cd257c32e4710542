"""The smaller blocks that `hopper.forward` takes for many short sequences, and for a paged step of few tokens."""

from dataclasses import replace
from itertools import product

import calls
import checks
import pytest
import torch
from calls import Geometry
from offline import absent_gpu
from test_offline import assert_fit, assert_sound_hopper_kernel

import rapt
from rapt.bench.cases import dense
from rapt.kernels.hopper.forward.config import keys_of_a_block
from rapt.kernels.passes import split_kv
from rapt.problem.hardware import TARGETS
from rapt.tuning.search import check_tunable
from rapt.tuning.steps import UNPAGED, Model
from rapt.tuning.warming import needed_kernels

# Head dims of keys and values, and a number of keys that is few at those dims.
SHORT = [(128, 128, 77), (192, 128, 150), (256, 256, 131)]
OPTIONS = {"full": {}, "causal": {"causal": True}, "window": {"window": (40, 3), "softcap": 5.0}}
HEAVY = OPTIONS["window"] | {"dropout_p": 0.1, "return_lse": True}


@pytest.fixture
def short(hopper, monkeypatch):
    """The `hopper` back end, for tests that would prove nothing if their calls took the usual blocks."""
    taken, launch = [], split_kv.launch

    def noting(attend, problem, config, *rest):
        taken.append(config.tiling.keys < keys_of_a_block(problem))
        launch(attend, problem, config, *rest)

    monkeypatch.setattr(split_kv, "launch", noting)
    yield hopper
    assert taken and all(taken)


def many_tiles(backend, queries, keys, dim, v_dim, kv_heads=2, layout=calls.dense):
    batch = 110 if backend.on_gpu else 2
    return layout(calls.random_sequences([(queries, keys)] * batch, backend.device, Geometry(2, kv_heads, dim, v_dim)))


def packed(backend):
    """Short on average. The last request has keys enough to split, and the gaps between requests hold NaN."""
    short = [(130, 150), (0, 5), (3, 0), (65, 65), (1, 63)] * (30 if backend.on_gpu else 1)
    lengths = [*short, (5, 9000 if backend.on_gpu else 900)]
    return calls.varlen(calls.random_sequences(lengths, backend.device, Geometry(2, 1, 192, 128)), gap=2)


def meta_call(batch, queries, keys, dim, v_dim):
    sizes = ((queries, dim), (keys, dim), (keys, v_dim))
    return [torch.empty(batch, rows, 8, width, dtype=torch.bfloat16, device="meta") for rows, width in sizes]


def meta_packed_call(batch, queries, keys, dim, v_dim):
    offsets = torch.empty(batch + 1, dtype=torch.int32, device="meta")
    return [*(tensor.flatten(0, 1) for tensor in meta_call(batch, queries, keys, dim, v_dim)), offsets, offsets]


def packed_launch(batch, keys, dim, v_dim, **options):
    return forward_launch(*meta_packed_call(batch, 130, keys, dim, v_dim), fn=rapt.varlen_attention, **options)


def forward_launch(*tensors, wanted=True, fn=rapt.attention, **options):
    with absent_gpu("sm90", lambda launch: wanted and launch.function == "hopper_forward") as launches:
        fn(*tensors, **options, pipeline="hopper.forward")
    (launch,) = (launch for launch in launches if launch.function == "hopper_forward")
    return launch


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("dim", "v_dim", "keys"), SHORT)
def test_options(short, dim, v_dim, keys, options):
    checks.check(short, many_tiles(short, 130, keys, dim, v_dim), **OPTIONS[options])


@pytest.mark.parametrize(("dim", "v_dim", "queries", "keys"), [(96, 96, 70, 1), (136, 72, 129, 64), (200, 256, 65, 33)])
def test_groups_padded_dims_and_one_or_two_blocks(short, dim, v_dim, queries, keys):
    call = many_tiles(short, queries, keys, dim, v_dim, kv_heads=1)
    checks.check(short, call, sinks=torch.randn(2, device=short.device))


@pytest.mark.parametrize(("dim", "v_dim", "keys"), SHORT)
def test_dropout_does_not_follow_the_blocks(short, dim, v_dim, keys):
    checks.check_dropout(short.name, many_tiles(short, 130, keys, dim, v_dim))


@pytest.mark.parametrize("options", OPTIONS)
def test_packed_options(short, options):
    checks.check(short, packed(short), **OPTIONS[options])


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("options", ["causal", "window"])
def test_a_paged_step_of_few_tokens(short, page_size, options):
    lengths = [(4, 9000 if short.on_gpu else 300), (0, 5), (1, 1), (11, 65)]
    sequences = calls.random_sequences(lengths, short.device, Geometry(16, 2, 128, 128))
    peaked = [(4 * q, k, v) for q, k, v in sequences]
    checks.check(short, calls.paged(peaked, page_size), **OPTIONS[options])


def test_packed_dropout(short):
    dense_call = many_tiles(short, 130, 150, 192, 128)
    # On a GPU, plain PyTorch would take minutes over this batch if it were packed.
    checks.check_dropout(short.name, calls.varlen(dense_call.sequences), same_call=dense_call)


@pytest.mark.parametrize(("dim", "v_dim", "keys"), SHORT)
def test_scores_that_keep_rising(short, dim, v_dim, keys):
    call = many_tiles(short, 130, keys, dim, v_dim)
    for q, k, _ in call.sequences:  # towards key 0, which the kernel visits last
        q[..., 0] = torch.linspace(-1, 8, len(q))[:, None]
        k[..., 0] = torch.arange(keys, 0, -1)[:, None] / 2
    checks.check(short, calls.dense(call.sequences))


def test_tune_refuses_a_batch_on_which_tiles_make_no_difference():
    check_tunable(dense(256, 2000, 16), TARGETS["sm90"], None)
    with pytest.raises(rapt.UnsupportedError, match="alike under every tile"):
        check_tunable(dense(256, 90, 16), TARGETS["sm90"], None)


@pytest.mark.parametrize(
    ("dim", "v_dim", "length", "pipeline"),
    [
        (128, 128, 64, "hopper.whole_k"),
        (128, 128, 90, "hopper.forward"),
        (192, 128, 64, "hopper.whole_k"),
        (192, 128, 150, "hopper.forward"),
    ],
)
def test_the_choice_of_pipeline_counts_on_them(dim, v_dim, length, pipeline):
    report = rapt.explain(rapt.attention, *meta_call(1000, length, length, dim, v_dim), target="sm90")
    assert report.pipeline == pipeline


@pytest.mark.offline
@pytest.mark.parametrize(("dim", "v_dim", "keys"), SHORT)
def test_dense_calls_take_them_only_for_many_short_sequences_of_known_lengths(dim, v_dim, keys):
    def kernel(batch, keys, **options):
        return forward_launch(*meta_call(batch, 130, keys, dim, v_dim), wanted=False, **options).key

    assert kernel(1000, keys) != kernel(1000, 2000) == kernel(2, keys)
    lens = calls.ints([1] * 1000, "meta")
    assert kernel(1000, keys, kv_lens=lens) == kernel(1000, 2000, kv_lens=lens)


@pytest.mark.offline
@pytest.mark.parametrize(("dim", "v_dim", "keys"), SHORT)
def test_packed_calls_take_one_by_their_mean_length_at_dim_192_alone(dim, v_dim, keys):
    def kernel(batch, keys):
        return packed_launch(batch, keys, dim, v_dim, wanted=False).key

    assert kernel(1000, 2000) == kernel(2, keys)
    assert (kernel(1000, keys) != kernel(1000, 2000)) == (dim == 192)


@pytest.mark.offline
@pytest.mark.parametrize("options", [{}, HEAVY], ids=["plain", "heavy"])
def test_the_packed_one_fits_an_sm(options):
    launch = packed_launch(1000, 150, 192, 128, **options)
    assert_fit([launch], "sm90")
    assert_sound_hopper_kernel(launch)


@pytest.mark.offline
@pytest.mark.parametrize(("dim", "v_dim", "keys"), SHORT)
@pytest.mark.parametrize("options", [{}, HEAVY], ids=["plain", "heavy"])
def test_they_fit_an_sm(dim, v_dim, keys, options):
    launch = forward_launch(*meta_call(1000, 130, keys, dim, v_dim), **options)
    assert_fit([launch], "sm90")
    assert_sound_hopper_kernel(launch)


@pytest.mark.offline
@pytest.mark.parametrize(("dim", "v_dim"), [dims[:2] for dims in SHORT])
def test_warming_meets_them(dim, v_dim):
    model = Model(replace(dense(1, 1, 8, dim=dim), v_dim=v_dim), backward=False)
    listed = {kernel.key for kernel in needed_kernels(model, UNPAGED, TARGETS["sm90"])}
    with absent_gpu("sm90", wanted=lambda launch: False) as launches:
        for queries, keys, causal in product((80, 300, 4000), (30, 80, 300, 1000), (False, True)):
            rapt.attention(*meta_call(200, queries, keys, dim, v_dim), causal=causal)
            rapt.varlen_attention(*meta_packed_call(200, queries, keys, dim, v_dim), causal=causal)
    assert {launch.name for launch in launches if launch.key not in listed} == set()
