"""Programmatic dependent launch (PDL), from sm90 on: a kernel may start while the one before it still runs."""

import triton
import triton.language as tl


@triton.jit
def pdl_wait(G: tl.constexpr) -> None:
    if G.PDL:
        tl.inline_asm_elementwise("griddepcontrol.wait; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def pdl_launch_dependents(G: tl.constexpr) -> None:
    if G.PDL:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)


def launch_options(pdl: bool, registers: int | None = None) -> dict[str, bool | int]:
    """Launch options, with multiply-add fusion off. Only NVIDIA's back end knows the optional ones."""
    options: dict[str, bool | int] = {"enable_fp_fusion": False}
    if pdl:
        options["launch_pdl"] = True
    if registers is not None:
        options["maxnreg"] = registers
    return options
