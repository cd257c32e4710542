"""FlashAttention-3's package, with the signatures of `flash_attn_interface` 3.0, run by Rapt."""

from rapt.integrations._flash.stand_in import StandIn
from rapt.integrations.flash_attn_3.flash_attn_interface import (
    flash_attn_combine,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
__version__ = "3.0.0"  # the release whose interface this is

_STAND_IN = StandIn(
    "flash_attn_3", __version__, {"flash_attn_3": __name__, "flash_attn_interface": f"{__name__}.flash_attn_interface"}
)


def install(*, override: bool = False) -> bool:
    """Makes `import flash_attn_interface` and `import flash_attn_3` give Rapt's, and returns whether they now do.

    An installed FlashAttention-3 is left in place, unless `override` is set.
    """
    return _STAND_IN.install(override)
