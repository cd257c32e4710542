"""The override in the docs, in torchtitan's own Llama. It needs a newer torch than the requirements files have."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import rapt

llama3 = pytest.importorskip("torchtitan.models.llama3")
PAGE = Path(__file__).parents[2] / "docs" / "training.md"
POSITIONS = torch.cat([torch.arange(length) for length in (9, 1, 22)])


def by_sdpa(self, *tensors, scale, **_):
    """Stands in for torchtitan's kernel, which needs a GPU."""
    document = (POSITIONS == 0).cumsum(0)
    mask = (document[:, None] == document).tril()
    q, k, v = (x.transpose(0, 1) for x in tensors)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1)


def logits_and_gradients(overrides):
    from torchtitan.config.override import OverrideConfig, apply_overrides
    from torchtitan.config.parallelism import ParallelismConfig

    config = llama3.build_model_config("debugmodel", parallelism=ParallelismConfig(), seq_len=len(POSITIONS))
    apply_overrides(OverrideConfig(imports=overrides), config)
    torch.manual_seed(0)
    model = config.build()
    model.init_states()
    tokens = torch.randint(config.vocab_size, POSITIONS.shape)
    logits = model(tokens, POSITIONS, model._get_attention_metadata(POSITIONS))
    return logits, *torch.autograd.grad(torch.nn.functional.cross_entropy(logits, tokens), [*model.parameters()])


@pytest.mark.training
def test_the_override_trains_a_llama_on_packed_documents(tmp_path, monkeypatch):
    (source,) = re.findall(r"^```py\n(from dataclasses.*?)^```$", PAGE.read_text(encoding="utf-8"), re.S | re.M)
    (tmp_path / "rapt_titan.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch("torchtitan.models.common.attention.VarlenInnerAttention.forward", by_sdpa):
        expected = logits_and_gradients([])
    with mock.patch.object(rapt, "varlen_attention", wraps=rapt.varlen_attention) as ours:
        got = logits_and_gradients(["rapt_titan.use_rapt"])
    assert ours.called
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
