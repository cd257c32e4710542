"""`rapt demo`: three calls on random data, checked and timed, on whatever this machine has."""

from typing import Annotated, Any

import torch
import typer

from rapt.bench.cases import Case, Shape, dense, paged
from rapt.bench.patterns import make_pattern
from rapt.bench.results import Result, Status
from rapt.bench.runner import Bench, run_case
from rapt.bench.timing import Clock
from rapt.cli.bench_report import outcome, print_notes
from rapt.cli.demo_model import generate_text
from rapt.cli.output import print_table, say

_DRAWN_ROWS = 8
_BLOCKS: dict[str, Any] = {"pattern": "blocks of 128", "given_as": "block_mask"}
# fp32, because most CPUs emulate the 16-bit types slowly.
CPU_CASES = (
    Case("demo", "dense", dense(2, 384, 8, 2, 64, causal=True, dtype=torch.float32)),
    Case("demo", "block-sparse", dense(1, 1024, 4, dim=64, dtype=torch.float32, **_BLOCKS)),
    Case("demo", "serving", paged([(200, 700), (1, 2048)] + [(1, 300)] * 6, 8, 2, 64, dtype=torch.float32)),
)
GPU_CASES = (
    Case("demo", "dense", dense(4, 4096, 16, causal=True), ("cudnn", "sdpa")),
    Case("demo", "block-sparse", dense(1, 8192, 16, **_BLOCKS), ("flex",)),
    Case("demo", "serving", paged([(2048, 8192)] + [(1, 4096)] * 32), ("sdpa-loop",)),
)


class _BriefClock(Clock):
    rounds = 1  # nothing is compared on a CPU, and the demo should be quick on a slow one


def demo(
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Generate text with this Hugging Face model or folder instead."),
    ] = None,
) -> None:
    """Run a dense call, a block-sparse one and a mixed serving batch, and check them against fp64. Needs no GPU."""
    if model is not None:
        generate_text(model)
        return
    on_gpu = torch.cuda.is_available()
    bench = Bench() if on_gpu else Bench(torch.device("cpu"), device_clock=_BriefClock())
    say(f"Running on {torch.cuda.get_device_name() if on_gpu else 'the CPU; with a GPU, peers are timed too'}.")
    results = []
    for case in GPU_CASES if on_gpu else CPU_CASES:
        say(f"  {case.label}: {case.shape.describe()}")
        if isinstance(case.shape, Shape) and case.shape.pattern:
            _draw_blocks(case.shape)
        results += run_case(case, bench)
    say()
    header = ("call", "pipeline", "error", "us", "peer", "peer us", "peer / Rapt")
    print_table(header, [_row(result) for result in results], numeric=("error", "us", "peer us", "peer / Rapt"))
    print_notes(results)
    say("\nThe error is relative L2 against fp64, on the worst of a sample of rows.")
    if any(result.entries[0].status is not Status.OK for result in results):
        say("FAILED: see the notes above.")
        raise typer.Exit(1)
    say("All results are right.")


def _draw_blocks(shape: Shape) -> None:
    (picks,) = make_pattern(shape, torch.device("cpu")).tensors
    say("    Each block of queries, a row here, computes only the blocks of keys that are marked:")
    for row in picks[:_DRAWN_ROWS].tolist():
        say("    " + "".join("#" if block in row else "." for block in range(len(picks))))
    if len(picks) > _DRAWN_ROWS:
        say(f"    and {len(picks) - _DRAWN_ROWS} rows more")


def _row(result: Result) -> list[str]:
    ours, peer = result.entries[0], result.best_peer
    error = "" if ours.error is None else f"{ours.error:.1e}"
    ratio = result.ratio(ours)
    against = [peer.name, outcome(peer), f"{ratio:.2f}"] if peer and ratio else ["", "", ""]
    return [result.case.label, ours.pipeline or "", error, outcome(ours), *against]
