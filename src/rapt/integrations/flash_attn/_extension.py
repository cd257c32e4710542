"""`flash_attn_2_cuda`. Transformer Engine imports from it whenever FlashAttention is there, and would fail without."""

from typing import Any, NoReturn

from rapt.problem.errors import UnsupportedError


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError(
        "flash_attn_2_cuda is FlashAttention's compiled extension, which Rapt does not replace; "
        "call the functions of flash_attn.flash_attn_interface"
    )


fwd = bwd = varlen_fwd = varlen_bwd = fwd_kvcache = _refuse
