"""The Hopper kernels weigh a block against an earlier peak, and must notice when that is too low."""

import calls
import checks
import pytest
import torch
from calls import Geometry

KEYS = 520


def rising(device, dtype, nats):
    """Scores rise towards key 0, which the kernels visit last: in each row, by up to `nats` every hundred keys."""
    (sequence,) = calls.random_sequences([(20, KEYS)], device, Geometry(1, 1, dtype=dtype))
    sequence.q[:, 0, 0] = torch.linspace(-1, 8, 20)
    sequence.k[:, 0, 0] = torch.arange(KEYS, 0, -1) * nats / 100
    return sequence


@pytest.mark.parametrize("name", ["hopper.forward", "hopper.whole_k"])
@pytest.mark.parametrize("nats", [3, 12, 100])
def test_scores_that_keep_rising(hopper, name, nats):
    for dtype in (torch.float16, torch.bfloat16) if hopper.on_gpu else (torch.float16,):
        checks.check(hopper._replace(name=name), calls.dense([rising(hopper.device, dtype, nats)]))


def test_a_bias_that_keeps_rising_after_hidden_keys(hopper):
    bias = (torch.arange(KEYS, 0, -1) * torch.linspace(0, 0.5, 20)[:, None]).to(hopper.device, torch.float16)
    bias[::2, 300:] = -torch.inf
    sequences = calls.random_sequences([(20, KEYS)], hopper.device, Geometry(1, 1))
    checks.check(hopper, calls.dense(sequences), bias=bias)


def test_a_row_s_bits_do_not_depend_on_a_neighbour_that_overflows(hopper):
    steep = rising(hopper.device, torch.float16, 30)
    calm = steep._replace(q=steep.q.clone())
    calm.q[5:, 0, 0] = 0
    results = [checks.run(hopper, calls.paged([own]), invariant=True) for own in (steep, calm)]
    checks.assert_same_bits(*([result[:5] for result in pair] for pair in results))


@pytest.mark.parametrize("name", ["hopper.forward", "hopper.whole_k"])
def test_dropout_on_scores_that_keep_rising(hopper, name):
    checks.check_dropout(name, calls.dense([rising(hopper.device, torch.float16, 12)]))
