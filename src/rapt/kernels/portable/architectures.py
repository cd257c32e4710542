"""What sets each GPU architecture apart for the portable kernels: its traits, and the rules that its tiles obey."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from rapt.dispatch.impl import Rule
from rapt.dispatch.rules import HAS_TRITON
from rapt.problem.hardware import Hardware
from rapt.runtime.releases import triton_is_before


class Footprint(NamedTuple):
    """What one program of the forward kernel takes."""

    shared_bytes: int
    warps: int
    rows: int
    keys: int
    v_width: int
    lookahead: int

    @property
    def sums_per_warp(self) -> int:
        """The fp32 scores and outputs that a warp keeps."""
        return self.rows * (self.keys + self.v_width) // self.warps


class TileRule(NamedTuple):
    holds: Callable[[Footprint, Hardware], bool]
    reason: str


class Architecture(NamedTuple):
    targets: tuple[str, ...]  # those of `TARGETS`; other cards follow their nearest relative
    # Without these a kernel does not launch.
    limits: tuple[TileRule, ...]
    # Tiles that break these run, but are not worth a compilation when tuning.
    economies: tuple[TileRule, ...]
    # The blocks to load ahead so that the next one is in flight throughout this one's products. NVIDIA's copies go
    # straight to shared memory and are issued after the products; AMD's are issued before them.
    lookahead: int
    # The tensor cores read a tall tile's operands in shared memory, and not in registers.
    reads_shared: bool = False
    # A tall tile's forward kernel may keep one more buffer busy than it loads ahead.
    holds_a_block: bool = False
    # Its changes of layout were seen to fit in the buffers of a plain, unpaged call, so tuning may fill the rest.
    reuses_buffers: bool = False
    # Queries stay in shared memory. AMD's only pass through on their way to registers.
    holds_queries: bool = True
    # The first release of Triton that compiles the kernels for it.
    least_triton: tuple[int, int] | None = None


_FITS_SHARED_MEMORY = TileRule(
    lambda tile, hardware: tile.shared_bytes <= hardware.shared_bytes, "needs more shared memory than a program has"
)
_FITS_TWICE = TileRule(
    lambda tile, hardware: 2 * tile.shared_bytes <= hardware.shared_bytes,
    "leaves no room for the further buffer and the padding of asynchronous copies",
)
_SUMS_FIT_REGISTERS = TileRule(
    lambda tile, _: tile.sums_per_warp <= 192 * 32, "leaves a thread too few of its 255 registers"
)
_SUMS_FIT_WAVES = TileRule(lambda tile, _: tile.sums_per_warp <= 192 * 64, "leaves a lane too few of its registers")
# Up to three blocks of scores and weights are there at once. Only eight warps on 64 rows fold the outputs in half.
_FITS_TENSOR_MEMORY = TileRule(
    lambda tile, _: tile.rows < 64 or 3 * tile.keys + tile.v_width * min(tile.rows / (16 * tile.warps), 1) <= 512,
    "needs more than the 512 columns of tensor memory",
)
_STAGED_IN_REGISTERS = TileRule(
    lambda tile, _: tile.lookahead <= 2, "stages blocks in registers, where more than two do not fit"
)

AMPERE = Architecture(("sm80",), (_FITS_SHARED_MEMORY,), (_SUMS_FIT_REGISTERS,), lookahead=2)
# The same instructions in 99 KB of shared memory.
SMALL_AMPERE = AMPERE._replace(targets=("sm86", "sm89"))
HOPPER = AMPERE._replace(targets=("sm90",), reads_shared=True, holds_a_block=True, reuses_buffers=True)
BLACKWELL = HOPPER._replace(targets=("sm100",), reuses_buffers=False, limits=(_FITS_SHARED_MEMORY, _FITS_TENSOR_MEMORY))
SMALL_BLACKWELL = AMPERE._replace(targets=("sm120",), holds_a_block=True)
CDNA3 = Architecture(
    ("gfx942",), (_FITS_SHARED_MEMORY,), (_SUMS_FIT_WAVES, _STAGED_IN_REGISTERS), lookahead=1, holds_queries=False
)
CDNA4 = CDNA3._replace(targets=("gfx950",))
# Waves of 32. Triton 3.6 knows the name, but its LLVM does not come back from the kernel.
GFX1250 = CDNA3._replace(
    targets=("gfx1250",), limits=(_FITS_TWICE,), economies=(_SUMS_FIT_REGISTERS,), least_triton=(3, 7)
)
# It takes Hopper's backward tiles, so that the CPU checks what the H100 runs.
INTERPRETED = AMPERE._replace(targets=(), reads_shared=True)

ARCHITECTURES = (AMPERE, SMALL_AMPERE, HOPPER, BLACKWELL, SMALL_BLACKWELL, CDNA3, CDNA4, GFX1250)


@cache
def architecture(hardware: Hardware) -> Architecture:
    for candidate in ARCHITECTURES:
        if hardware.arch in candidate.targets:
            return candidate
    if hardware.is_amd:
        return CDNA3
    if not hardware.is_nvidia:
        return INTERPRETED
    relatives = ((120, SMALL_BLACKWELL), (100, BLACKWELL), (90, HOPPER))
    return next((relative for least, relative in relatives if hardware.capability >= least), SMALL_AMPERE)


def has_compiler(hardware: Hardware) -> bool:
    least = architecture(hardware).least_triton
    return least is None or not triton_is_before(*least)


def converts_fp8(hardware: Hardware) -> bool:
    """Whether it has instructions that widen e4m3. gfx942's are for another encoding."""
    return hardware.capability >= 89 or hardware.arch == "gfx950"


def register_limit(hardware: Hardware) -> int | None:
    """No config has over 256 threads an SM, so all may have the most; left to itself, ptxas spills earlier."""
    return 255 if hardware.is_nvidia else None


def obeys(rules: tuple[TileRule, ...], tile: Footprint, hardware: Hardware) -> bool:
    return all(rule.holds(tile, hardware) for rule in rules)


# Of the kernels that have no matrix product, and of those that have.
COMPILES = (
    Rule(
        lambda _, hardware: hardware.is_gpu or hardware.arch == "interpreter",
        "needs an NVIDIA or AMD GPU, or TRITON_INTERPRET=1",
    ),
    HAS_TRITON,
    Rule(lambda _, hardware: has_compiler(hardware), "needs a newer Triton to compile for {hardware.arch}"),
)
RULES = (
    Rule(
        lambda _, hardware: hardware.capability >= 80 or hardware.is_amd or hardware.arch == "interpreter",
        "needs an NVIDIA GPU from Ampere on, an AMD GPU, or TRITON_INTERPRET=1, not {hardware.arch}",
    ),
    *COMPILES[1:],
)
