"""FlashAttention-2's package, with the modules and signatures of `flash_attn` 2.8, run by Rapt."""

from rapt.integrations._flash.stand_in import StandIn
from rapt.integrations.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
__version__ = "2.8.3"  # the release whose interface this is; callers choose their arguments by it

_STAND_IN = StandIn("flash_attn", __version__, {"flash_attn": __name__, "flash_attn_2_cuda": f"{__name__}._extension"})


def install(*, override: bool = False) -> bool:
    """Makes `import flash_attn` give this package, in this process, and returns whether it now does.

    An installed FlashAttention-2 is left in place, unless `override` is set.
    """
    return _STAND_IN.install(override)
