"""What a call may ask of an implementation beyond plain attention. Each implementation lists those that it has."""

from enum import Enum


class Feature(Enum):
    """The values complete "takes no ..."."""

    ALIBI = "ALiBi slopes"
    BIAS = "bias"
    BLOCK_MASK = "block mask"
    DETERMINISTIC = "call with deterministic=True"
    DROPOUT = "dropout"
    FP8_CACHE = "FP8 cache"
    FP8_QUERIES = "FP8 queries"
    INVARIANT = "call with invariant=True"
    LEARNED = "score_mod whose captured tensors require grad"
    MASK = "mask tensor"
    MASK_MOD = "mask_mod"
    MAX_LOGITS = "call with return_max_logits=True"
    PAGED = "paged cache"
    QUANTIZE = "call with quantize"
    Q_ROPE = "q_rope"
    SCORE_MOD = "score_mod"
    SOFTCAP = "soft cap"
    TREE = "tree mask"
    TREE_WINDOW = "tree mask with a window"
    WINDOW = "window"
    FP8_ROWS = "rows in an FP8 kv_format"
    MIXED_ROWS = "extra_kv in q's dtype beside a kv_format"
    KEY_STATS = "call that wants each row's largest score, and its LSE without the sink"
