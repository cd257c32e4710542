"""Small DeepSeek-V4 layers, transformers' as the oracle, and a driver that serves known sequences in any steps."""

import copy
import functools

import torch
from checks import assert_same_bits

from rapt import dsv4

KINDS = ("sliding", "csa", "hca")
YARN = {
    "rope_type": "yarn",
    "factor": 16.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "original_max_position_embeddings": 65536,
}
# With few index heads, many scores would tie at zero.
TINY = {
    "hidden_size": 48,
    "num_attention_heads": 4,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 24,
    "o_groups": 2,
    "o_lora_rank": 16,
    "sliding_window": 16,
    "index_n_heads": 32,
    "index_head_dim": 32,
    "index_topk": 8,
}
AROUND_ATTENTION = {
    "vocab_size": 97,
    "moe_intermediate_size": 16,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "num_hash_layers": 0,
    "experts_implementation": "eager",  # a GPU's grouped product restricts dtypes and sizes
    "hc_mult": 2,
    "hc_sinkhorn_iters": 2,
    "initializer_range": 0.2,
    "eos_token_id": None,
    "pad_token_id": 0,
}


def stock_config(sizes=TINY, **changes):
    """One layer of each kind. Without sizes, they are the Flash model's."""
    from transformers import DeepseekV4Config

    fixed = {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "rope_parameters": dict(YARN)}
    return DeepseekV4Config(**(fixed | sizes | changes), attn_implementation="eager")


def randomise(module):
    """transformers leaves sinks and biases empty or zero, and norms at one, where mixing them up would not show."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if name.endswith(("sinks", "position_bias")):
                parameter.normal_()
            elif name.endswith("norm.weight"):
                parameter.uniform_(0.5, 1.5)
    return module


def pair(kind, config=None, device="cpu", dtype=torch.float32):
    """transformers' layer in fp32, and Rapt's with the same weights.

    They are drawn on the CPU, so that every lane has the same: others might hold a near tie in the indexer's scores.
    """
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Attention

    config = stock_config() if config is None else config
    stock = randomise(DeepseekV4Attention(config, KINDS.index(kind)).eval())
    layer = dsv4.Attention(dsv4.Config.from_transformers(config), KINDS.index(kind), dtype=dtype)
    layer.load_state_dict(stock.state_dict())
    stock.load_state_dict(layer.state_dict())
    return stock.to(device), layer.to(device)


def models(place="cpu", **changes):
    """A whole model of transformers', and a converted copy."""
    from transformers import DeepseekV4ForCausalLM

    stock = DeepseekV4ForCausalLM(stock_config(TINY | AROUND_ATTENTION, **changes))
    stock = randomise(stock).to(place).eval()
    return stock, dsv4.convert_model(copy.deepcopy(stock))


def fixed(seed, *shape):
    """The same under any release of torch, which its random numbers need not be."""
    counter = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return ((counter + seed).square() * 0.618).sin().float().view(shape)


def prompts(*shape, place="cpu"):
    return torch.randint(1, AROUND_ATTENTION["vocab_size"], shape).to(place)


def own_layer(kind, device="cpu", dtype=None, sizes=TINY, **changes):
    config = dsv4.Config(layer_kinds=[kind], **(sizes | changes))
    return randomise(dsv4.Attention(config, 0, device=device, dtype=dtype))


def stock_output(stock, x):
    """Of whole sequences, [batch, tokens, hidden]."""
    from transformers.models.deepseek_v4 import modeling_deepseek_v4

    positions = torch.arange(x.shape[1], device=x.device)
    distance = positions[:, None] - positions
    seen = (distance >= 0) & (distance < stock.sliding_window)
    mask = torch.where(seen, 0.0, -torch.inf).to(x.dtype).expand(len(x), 1, -1, -1)
    rotary = modeling_deepseek_v4.DeepseekV4RotaryEmbedding(stock.config).to(x.device)
    positions = positions.expand(len(x), -1)
    if hasattr(modeling_deepseek_v4, "create_compression_mask"):  # from 5.26
        counts = torch.arange(x.shape[1] + 1, device=x.device).expand(len(x), -1)
        mask = {"sliding_attention": mask, "compression": counts}
    return stock(x, {name: rotary(x, positions, name) for name in ("main", "compress")}, positions, mask)[0]


def state_of(cache):
    return [tensor for state in cache._states.values() for tensor in state.tensors()]


def snapshot(cache):
    return copy.deepcopy(vars(cache._books)), [tensor.clone() for tensor in (cache._table, *state_of(cache))]


def assert_unchanged(cache, before):
    books, tensors = snapshot(cache)
    assert books == before[0]
    assert_same_bits(tensors, before[1], "the cache's tensors")


def dirty_cache(layer, **sizes):
    """For this layer alone, and full of NaN."""
    like = layer.kv_proj.weight
    cache = dsv4.Cache(layer.config, layers=[layer.layer_idx], dtype=like.dtype, device=like.device, **sizes)
    for tensor in state_of(cache):
        tensor.fill_(255 if tensor.dtype == torch.uint8 else torch.nan)
    return cache


class Server:
    """Feeds each sequence its text, and noise for the drafts that will be rejected. Gathers the accepted outputs."""

    def __init__(self, layer, cache, run=None, into=None, pipeline=None):
        self.cache, self.into, self.texts, self.outputs = cache, into, {}, {}
        self.run = run or functools.partial(layer, pipeline=pipeline)

    def add(self, text):
        sequence = self.cache.add()
        self.texts[sequence], self.outputs[sequence] = text, []
        return sequence

    def left(self, sequence):
        return len(self.texts[sequence]) - self.cache.length(sequence)

    @torch.no_grad()
    def step(self, accepted, rejected=None):
        rejected = dict.fromkeys(accepted, 0) | (rejected or {})
        rows = []
        for sequence, count in accepted.items():
            text, start = self.texts[sequence], self.cache.length(sequence)
            noise = text.new_empty((rejected[sequence], text.shape[1])).normal_(std=3)
            rows.append(torch.cat((text[start : start + count], noise)))
        counts = dict(zip(accepted, map(len, rows), strict=True))
        step = self.cache.step(counts, drafts=max(rejected.values()), into=self.into)
        real = sum(counts.values())
        out = self.run(torch.cat((*rows, rows[0].new_full((step.tokens - real, rows[0].shape[1]), torch.nan))), step)
        assert (out[real:] == 0).all(), "a padding row's output is not 0"
        for sequence, part in zip(accepted, out[:real].split(list(counts.values())), strict=True):
            self.outputs[sequence].append(part[: len(part) - rejected[sequence]].clone())
            self.cache.rollback(sequence, rejected[sequence])

    def output(self, sequence):
        return torch.cat(self.outputs[sequence])


def assert_near(got, expected, tolerance=2e-5):
    """Row by row, so that one wrong token shows."""
    assert got.shape == expected.shape
    errors = (got.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)
    wrong = (~(errors <= tolerance)).nonzero()
    assert not len(wrong), f"{len(wrong)} rows are off by up to {errors.max():.2e}, first {wrong[0].tolist()}"


def assert_mostly_near(got, expected, tolerance=2e-5):
    """For quantised rows: a last bit may tip a value over to the next step, which shows in the tokens that see it."""
    assert_near(got, expected, 3e-2)
    assert ((got - expected).double().norm(dim=-1) / expected.double().norm(dim=-1)).quantile(0.25) <= tolerance
