"""DeepSeek-V4's attention layer, its cache, and the kernels that an engine with a cache of its own needs.

The names below are public. The modules of this package are not.
"""

from rapt.dsv4.cache import Cache
from rapt.dsv4.config import Config
from rapt.dsv4.converted import convert_model
from rapt.dsv4.kernels import csa_translate_pack, swa_write, update_compressor_states, write_rows
from rapt.dsv4.layer import Attention
from rapt.dsv4.step import Step
from rapt.ops.indexer import indexer_scores, top_k

__all__ = [
    "Attention",
    "Cache",
    "Config",
    "Step",
    "convert_model",
    "csa_translate_pack",
    "indexer_scores",
    "swa_write",
    "top_k",
    "update_compressor_states",
    "write_rows",
]
