"""A mask function becomes Rapt's own options, a `mask_mod` or, as a last resort, a tensor."""

import pytest
import torch
from tiny_models import compiled, error, positions

import rapt

LABELS = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1, 2], [0, 0, 0, 0, 0, 0, 0, 1, 1]])
POSITIONS = positions((3, 5, 1), (7, 2))
BLOCKS = torch.tensor([-1, -1, -1, -1, 0, 0, 0, -1, -1]).expand(2, -1)


def by_position(function, table):
    return lambda b, h, q, kv: function(b, h, table[b, q], table[b, kv])


def packed(m, function, labels=LABELS):
    return m.and_masks(function, m.packed_sequence_mask_function(labels))


READ = {
    "window": lambda m: m.sliding_window_causal_mask_function(3),
    "two-sided window": lambda m: m.sliding_window_bidirectional_mask_function(2),
    "packed window": lambda m: packed(m, m.sliding_window_causal_mask_function(3)),
    "packed by position": lambda m: packed(m, by_position(m.sliding_window_causal_mask_function(3), POSITIONS)),
    "packed encoder": lambda m: packed(m, by_position(m.bidirectional_mask_function, POSITIONS)),
}
LOWERED = {
    "chunks": lambda m: m.chunked_causal_mask_function(4, torch.tensor([0, 1])),
    "packed chunks": lambda m: packed(m, by_position(m.chunked_causal_mask_function(2, LABELS[:, 0]), POSITIONS)),
    "blocks, then packing": lambda m: packed(m, m.or_masks(m.causal_mask_function, m.blockwise_overlay(BLOCKS))),
    "positions without labels": lambda m: by_position(m.causal_mask_function, POSITIONS),
    "every other key": lambda m: m.and_masks(m.causal_mask_function, lambda b, h, q, kv: (q - kv) // 2 >= 1),
    "anti-causal": lambda m: m.and_masks(lambda b, h, q, kv: q <= kv),
    "one row's labels": lambda m: m.and_masks(lambda b, h, q, kv: LABELS[0, q] == LABELS[0, kv]),
}
# A graph cannot tell these from those that it reads.
LOWERED_UNCOMPILED = {
    "the first head's": lambda m: lambda b, h, q, kv: kv <= q + h,
    "products beyond int32": lambda m: lambda b, h, q, kv: (q * 2**29 + kv) % 7 < 4,
    "an empty window": lambda m: m.and_masks(m.sliding_window_overlay(0)),
    "later rows": lambda m: lambda b, h, q, kv: q >= 2,
    "labels that recur": lambda m: packed(m, m.causal_mask_function, LABELS % 2),
    "positions with gaps": lambda m: packed(m, by_position(m.sliding_window_causal_mask_function(3), 2 * POSITIONS)),
    "negative positions": lambda m: packed(m, by_position(m.bidirectional_mask_function, POSITIONS - 1)),
    "unequal labels": lambda m: m.and_masks(lambda b, h, q, kv: LABELS[b, q] != LABELS[b, kv]),
}
EVALUATED = {"no lowering": lambda m: lambda b, h, q, kv: torch.gcd(q, kv) != 2}
FUNCTIONS = READ | LOWERED | LOWERED_UNCOMPILED | EVALUATED
STEP = {"batch_size": 2, "q_length": 9, "kv_length": 9, "use_vmap": False}


@pytest.mark.parametrize(
    ("name", "compiling"), [(name, False) for name in FUNCTIONS] + [(name, True) for name in READ | LOWERED | EVALUATED]
)
def test_attention_is_the_function_s(name, compiling):
    transformers = pytest.importorskip("transformers")
    rapt.integrations.transformers.register()
    m, module, make = transformers.masking_utils, torch.nn.Module(), FUNCTIONS[name]
    make_mask, attend = m.AttentionMaskInterface()["rapt"], transformers.AttentionInterface()["rapt"]

    def layer(q, k, v):
        mask = make_mask(**STEP | {"use_vmap": "int32" in name}, mask_function=make(m))
        uses = [getattr(mask.route, field, None) is not None for field in ("function", "mask")]
        return attend(module, q, k, v, mask)[0], uses

    q, k, v = torch.randn(3, 2, 2, 9, 16)
    out, uses = (compiled(layer) if compiling else layer)(4 * q, k, v)
    visible = m.sdpa_mask(**STEP, mask_function=make(m), allow_is_causal_skip=False)
    weights = (q @ k.mT).masked_fill(~visible, -torch.inf).softmax(-1).nan_to_num()
    assert error(out.transpose(1, 2), weights @ v) < 1e-5
    assert uses == [name in LOWERED | LOWERED_UNCOMPILED, name in EVALUATED]
