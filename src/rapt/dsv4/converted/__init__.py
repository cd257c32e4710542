"""Runs a transformers DeepSeek-V4 model on Rapt's layer. The modules here import transformers; this one does not."""

from typing import TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def convert_model(model: Model, *, numerics: str = "transformers") -> Model:
    """Switches the attention of a `DeepseekV4ForCausalLM` or `DeepseekV4Model` to Rapt's, in place, and returns it.

    The parameters and the `state_dict` stay as they are. Each row of a padded batch gets the result that it would get
    alone. What the layer cannot do, such as beam search or a custom mask, raises `rapt.UnsupportedError`.
    `numerics` is that of `Config`.
    """
    from rapt.dsv4.converted.model import convert

    convert(model, numerics)
    return model
