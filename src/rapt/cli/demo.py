"""`rapt demo`: two calls on random data, checked and timed, on whatever this machine has."""

from typing import Annotated

import torch
import typer

from rapt.bench.cases import Case, dense, paged
from rapt.bench.results import Result, Status
from rapt.bench.runner import Bench, run_case
from rapt.bench.timing import Clock
from rapt.cli.bench_report import outcome, print_notes
from rapt.cli.demo_model import generate_text
from rapt.cli.output import print_table, say

# fp32, because most CPUs emulate the 16-bit types slowly.
CPU_CASES = (
    Case("demo", "dense", dense(2, 384, 8, 2, 64, causal=True, dtype=torch.float32)),
    Case("demo", "serving", paged([(200, 700), (1, 2048)] + [(1, 300)] * 6, 8, 2, 64, dtype=torch.float32)),
)
GPU_CASES = (
    Case("demo", "dense", dense(4, 4096, 16, causal=True), ("cudnn", "sdpa")),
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
    """Run a dense call and a mixed prefill/decode batch, and check both against fp64. Needs no GPU."""
    if model is not None:
        generate_text(model)
        return
    on_gpu = torch.cuda.is_available()
    bench = Bench() if on_gpu else Bench(torch.device("cpu"), device_clock=_BriefClock())
    say(f"Running on {torch.cuda.get_device_name() if on_gpu else 'the CPU; with a GPU, peers are timed too'}.")
    results = []
    for case in GPU_CASES if on_gpu else CPU_CASES:
        say(f"  {case.label}: {case.shape.describe()}")
        results += run_case(case, bench)
    say()
    header = ("call", "pipeline", "error", "us", "peer", "peer us", "peer / Rapt")
    print_table(header, [_row(result) for result in results], numeric=("error", "us", "peer us", "peer / Rapt"))
    print_notes(results)
    say("\nThe error is relative L2 against fp64, on the worst of a sample of rows.")
    if any(result.entries[0].status is not Status.OK for result in results):
        say("FAILED: see the notes above.")
        raise typer.Exit(1)
    say("Both results are right.")


def _row(result: Result) -> list[str]:
    ours, peer = result.entries[0], result.best_peer
    error = "" if ours.error is None else f"{ours.error:.1e}"
    ratio = result.ratio(ours)
    against = [peer.name, outcome(peer), f"{ratio:.2f}"] if peer and ratio else ["", "", ""]
    return [result.case.label, ours.pipeline or "", error, outcome(ours), *against]
