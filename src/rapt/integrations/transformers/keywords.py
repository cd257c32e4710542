"""A model hands every keyword argument of its `forward` down to attention. Those that Rapt does not take end here."""

import inspect
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from rapt.problem.errors import UnsupportedError

BYSTANDERS = frozenset(
    {
        # Bounds that other kernels need to size their grids.
        *("max_length_q", "max_length_k", "max_seqlen", "max_seqlen_q"),
        # For the cache, which has been updated by now, and for layers of other kinds.
        *("use_cache", "cache_position", "past_key_values", "cache", "seq_idx", "encoder_hidden_states"),
        # For the embeddings.
        *("input_ids", "inputs_embeds", "token_type_ids", "mm_token_type_ids", "special_tokens_mask"),
        *("position_embeddings", "interpolate_pos_encoding", "rope_deltas", "image_sizes"),
        *("image_grid_thw", "video_grid_thw", "second_per_grid_ts"),
        # For the head, the loss and the form of the result.
        *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "logits_indices", "logits_processor_args"),
        *("return_dict", "output_hidden_states", "output_router_logits"),
    }
)

V4_PACKING = (
    "DeepSeek-V4 compresses neighbouring tokens together, so packed documents would mix; "
    "give each document a row of its own"
)


class Settings(NamedTuple):
    """Those of `register`."""

    ignored: Collection[str]
    invariant: bool


registered = Settings(BYSTANDERS, invariant=False)  # the latest, which a context-parallel model follows too


def refuse_others(keywords: Mapping[str, object], ignored: Collection[str]) -> None:
    for name, value in keywords.items():
        if value is None or name in ignored:
            continue
        if name == "output_attentions":
            if value:
                raise UnsupportedError(
                    'output_attentions=True, but Rapt never forms the weights; use attn_implementation="eager"'
                )
        elif name == "block_indices":
            raise UnsupportedError('block_indices was given, but Rapt has no block-sparse attention; use "sdpa"')
        else:
            raise UnsupportedError(
                f"{name} was passed to attention, and Rapt does not take it here. If it has no bearing on attention, "
                f"say so with rapt.integrations.transformers.register(ignore=[{name!r}])"
            )


@torch.compiler.assume_constant_result
def splits_its_tokens(layer: type[torch.nn.Module]) -> bool:
    """As Qwen's image and audio encoders do. They attend to one piece at a time, so any offsets are the text's."""
    return layer.__module__.startswith("transformers.") and "cu_seqlens" in inspect.signature(layer.forward).parameters


def refuse_stray_offsets(module: object) -> None:
    """For a layer that has no mask and is not causal. Those of transformers make offsets for FlashAttention alone."""
    if type(module).__module__.startswith("transformers."):
        raise UnsupportedError(
            f"cu_seq_lens_q reached {type(module).__name__}, whose tokens it does not count: the model hands its "
            "text's offsets to another encoder too. Pack by position_ids alone, or leave that encoder to SDPA with "
            'attn_implementation={"text_config": "rapt"}'
        )
