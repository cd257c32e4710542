"""What a call may ask of an implementation beyond plain attention. Each implementation lists those that it has."""

from enum import Enum


class Feature(Enum):
    """The values complete "takes no ..."."""

    ALIBI = "ALiBi slopes"
    BIAS = "bias"
    DETERMINISTIC = "call with deterministic=True"
    DROPOUT = "dropout"
    FP8_CACHE = "FP8 cache"
    INVARIANT = "call with invariant=True"
    MASK = "mask tensor"
    PAGED = "paged cache"
    SOFTCAP = "soft cap"
    TREE = "tree mask"
    WINDOW = "window"
