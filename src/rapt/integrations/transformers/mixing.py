"""Layers other than attention that carry one packed document into the next. No mask stops them."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.import_utils import is_causal_conv1d_available

# Mamba-1's scan has no argument for the boundaries.
_UNBOUNDED_SCANS = ("jamba", "zamba")


def recurs(model: PreTrainedModel) -> bool:
    """Whether some layers carry state from token to token, which no mask stops."""
    kinds = getattr(model.config, "layer_types", None) or getattr(model.config, "layers_block_type", None) or ()
    return any(word in str(kind) for kind in kinds for word in ("linear", "mamba", "conv", "hybrid", "recurrent"))


def _blends(config: Any) -> bool:
    """Whether convolutions or embeddings join neighbouring tokens, whatever the model is told."""
    return config.model_type in ("canine", "convbert", "nystromformer") or getattr(config, "trigram_input", False)


@torch.compiler.assume_constant_result
def _has_bounded_convolution(module: str, from_the_hub: bool) -> bool:
    """Only the `causal_conv1d` kernel reads `seq_idx`. Its fallback in PyTorch drops the argument."""
    return hasattr(sys.modules[module], "causal_conv1d_fn") and (from_the_hub or is_causal_conv1d_available())


def why_documents_would_mix(model: Any, recurrent: bool, given: Mapping[str, Any], inputs: Tensor) -> str | None:
    """With what to do about it. None if they stay apart."""
    name, remedy = type(model).__name__, "give each document a row of its own"
    if _blends(model.config):
        return f"{name} blends neighbouring tokens outside attention; {remedy}"
    if not recurrent:
        return None
    reason = f"the recurrent layers of {name} would carry one document into the next; {remedy}"
    if model.config.model_type in _UNBOUNDED_SCANS:
        return reason
    told = given.get("seq_idx") is not None and given.get("cu_seq_lens_q") is not None
    if told and inputs.is_cuda and _has_bounded_convolution(type(model).__module__, model.use_kernels):
        return None
    return f"{reason}, or if they run on the causal_conv1d kernel, pass seq_idx, cu_seq_lens_q and cu_seq_lens_k"
