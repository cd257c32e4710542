"""A model that is asked for "rapt" runs on it, or says that it does not."""

import warnings

import pytest
import torch
from tiny_models import release

import rapt

transformers = pytest.importorskip("transformers")


def load(kind, implementation="rapt", head="AutoModel"):
    """The model, without weights, and what Rapt says of it."""
    rapt.integrations.transformers.register()
    with torch.device("meta"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = transformers.AutoConfig.for_model(kind)
        model = getattr(transformers, head).from_config(config, attn_implementation=implementation)
    return model, [str(warning.message) for warning in caught if "Rapt" in str(warning.message)]


@pytest.mark.parametrize(("kind", "head"), [("longformer", "AutoModelForMaskedLM"), ("mamba", "AutoModelForCausalLM")])
def test_a_model_that_never_calls_rapt_says_so_once(kind, head):
    model, said = load(kind, head=head)
    assert len(said) == 1 and said[0].startswith(f"{type(model).__name__} does not run on Rapt")
    assert load(kind, "eager", head)[1] == []


def test_a_model_that_runs_on_rapt_in_part_names_the_rest():
    (said,) = load("clap")[1]
    assert "only in part" in said and said.endswith("ClapAudioSelfAttention")
    assert load("clap", {"text_config": "rapt"})[1] == []


@pytest.mark.parametrize("kind", ["bert", "siglip", "t5"])
def test_a_model_that_runs_on_rapt_says_nothing(kind):
    assert load(kind)[1] == []


def test_a_change_of_attention_is_judged_too():
    model = load("clap", "eager")[0]
    with pytest.warns(UserWarning, match="only in part"):
        model.set_attn_implementation("rapt")


@pytest.mark.parametrize("kind", ["git", "sam", "falcon", "gptj", "gpt_neo"])
def test_a_model_with_a_table_of_attention_classes_is_refused(kind):
    if kind not in ("git", "sam") and release() > (5, 17):
        pytest.skip("later releases give it the common interface")
    with pytest.raises(rapt.UnsupportedError, match=r"Config does not run on Rapt.*'eager'"):
        load(kind)
    assert load(kind, "eager")[1] == []


def test_the_rest_of_a_refused_model_can_run_on_rapt():
    model, said = load("deepseek_vl_hybrid", {"text_config": "rapt"})
    assert said == [] and model.config.text_config._attn_implementation == "rapt"
