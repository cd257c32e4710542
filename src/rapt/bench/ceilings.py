"""The card's limits, measured by the same method as the cases."""

from functools import partial

import torch

from rapt.bench.results import Ceilings
from rapt.bench.timing import Call, Clock, time_calls

READ_BYTES = 4 << 30
MATMUL_SIDE = 8192


def measure_ceilings(
    device: torch.device | str = "cuda",
    clock: Clock | None = None,
    read_bytes: int = READ_BYTES,
    matmul_side: int = MATMUL_SIDE,
) -> Ceilings:
    # Random data throughout: zeros draw less power and run faster than real data does.
    words = torch.empty(read_bytes // 4, dtype=torch.int32, device=device).random_()
    reads: dict[str, Call] = {"torch": words.max}
    if words.is_cuda:
        from rapt.bench.read_kernel import read_all  # needs Triton

        reads = {f"{blocks} blocks": partial(read_all, words, blocks) for blocks in (16, 64)}
    a, b = torch.randn(2, matmul_side, matmul_side, dtype=torch.bfloat16, device=device)
    scalar = torch.zeros(1, device=device)
    times = time_calls({**reads, "matmul": lambda: a @ b.T, "empty": scalar.zero_}, clock)
    return Ceilings(
        read_gb_per_s=read_bytes / min(times[name] for name in reads) / 1e3,
        matmul_tflop_per_s=2 * matmul_side**3 / times["matmul"] / 1e6,
        empty_graph_us=times["empty"],
    )
