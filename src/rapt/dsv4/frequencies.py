"""The rotary frequencies. Angles are computed from them for each step, so no table grows with the context."""

import math
from functools import cache

import torch
from torch import Tensor

from rapt.dsv4.config import Config
from rapt.problem.tracing import is_traced

WHOLE_TURN = 2**64


def frequencies(config: Config, kind: str) -> list[float]:
    """Radians a position, for each pair of columns."""
    pairs = config.qk_rope_head_dim // 2
    if kind == "sliding":
        return [config.rope_theta ** (-pair / pairs) for pair in range(pairs)]
    theta = config.compress_rope_theta

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(config.yarn_original_length / (math.tau * times), theta)

    # YaRN leaves the fast pairs alone, slows the slow ones by its factor, and blends those between.
    fast = max(math.floor(pair_that_turns(config.yarn_beta_fast)), 0)
    slow = min(math.ceil(pair_that_turns(config.yarn_beta_slow)), 2 * pairs - 1)
    blends = (min(max((pair - fast) / (slow - fast or 1), 0), 1) for pair in range(pairs))
    return [theta ** (-pair / pairs) * (1 - blend + blend / config.yarn_factor) for pair, blend in enumerate(blends)]


def turns(config: Config, kind: str, device: torch.device) -> Tensor:
    """The frequencies in the kernels' fixed point. Shared by all layers and caches."""
    # A tracer's tensor must not outlive its trace, and a fake mode refuses a real one.
    is_watched = is_traced(None) or torch._C._are_functorch_transforms_active()
    return (_new_turns if is_watched else _shared_turns)(config, kind, device)


def _new_turns(config: Config, kind: str, device: torch.device) -> Tensor:
    exact = (round(frequency / math.tau * WHOLE_TURN) for frequency in frequencies(config, kind))
    signed = [(value + WHOLE_TURN // 2) % WHOLE_TURN - WHOLE_TURN // 2 for value in exact]
    with torch.inference_mode(False):
        return torch.tensor(signed, dtype=torch.int64, device=device)


_shared_turns = cache(_new_turns)
