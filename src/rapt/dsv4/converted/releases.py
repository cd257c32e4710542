"""What differs between the releases of transformers."""

import inspect
from typing import Any

import transformers
from packaging.version import Version

from rapt.problem.errors import UnsupportedError

TESTED = "5.17 to 5.27"
# Earlier releases pool left padding into their compressed entries.
POOLS_PADDING = Version(transformers.__version__).release < (5, 26)


def unsupported_release(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"{cause}; this is transformers {transformers.__version__}, and convert_model is known to work on {TESTED}"
    )


def model_class() -> Any:
    if not hasattr(transformers, "DeepseekV4Model"):
        raise unsupported_release("there is no DeepseekV4Model")
    return transformers.DeepseekV4Model


def forward_parameters() -> tuple[tuple[str, ...], str]:
    """The model's positional parameters, and the one for its cache, which 5.24 renamed."""
    parameters = inspect.signature(model_class().forward).parameters.values()
    names = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)[1:]
    cache = "cache" if "cache" in names else "past_key_values"
    if missing := {"input_ids", "attention_mask", "position_ids", "inputs_embeds", cache}.difference(names):
        raise unsupported_release(f"DeepseekV4Model.forward does not take {' or '.join(sorted(missing))}")
    return names, cache
