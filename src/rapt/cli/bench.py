"""`rapt bench`: time Rapt against its peers on this machine's GPU."""

import gc
import shlex
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from rapt.bench.cases import AUTOMATIC, Case
from rapt.bench.ceilings import measure_ceilings
from rapt.bench.compare import Record, read_record
from rapt.bench.dsv4.sparse import Sparse
from rapt.bench.results import Run, Status, describe_environment
from rapt.bench.runner import Bench, run_case
from rapt.bench.suites import select_cases
from rapt.cli.bench_file import ResultFile
from rapt.cli.bench_report import print_comparison, print_heading, print_suite
from rapt.cli.output import CommandError, bad_input_as_error, print_table, require_file_path, say
from rapt.ops import registries

PATTERNS_HELP = "Suites or cases, with shell wildcards: dense, 'paged/decode-*', '*-causal'. Default: all."
PIPELINE_HELP = f"Force a pipeline or back end. Repeat it to time several; '{AUTOMATIC}' is Rapt's own choice."
PEER_HELP = "Time only this peer, of those that --list names. Repeat it, or use wildcards: 'flash-attn-*'."
JSON_HELP = "Write the results here. A file that exists is replaced only once the run is complete."
COMPARE_HELP = "Show regressions against this file, which an earlier run wrote with --json."


def bench(
    patterns: Annotated[list[str] | None, typer.Argument(help=PATTERNS_HELP, show_default=False)] = None,
    pipeline: Annotated[list[str] | None, typer.Option(help=PIPELINE_HELP, show_default=False)] = None,
    peer: Annotated[list[str] | None, typer.Option(help=PEER_HELP, show_default=False)] = None,
    peers: Annotated[bool, typer.Option(help="Time the peers too.")] = True,
    invariant: Annotated[bool, typer.Option(help="Time invariant=True too, where a case has it.")] = True,
    list_only: Annotated[bool, typer.Option("--list", help="List the cases and run nothing.")] = False,
    json_path: Annotated[Path | None, typer.Option("--json", help=JSON_HELP)] = None,
    compare: Annotated[Path | None, typer.Option(help=COMPARE_HELP)] = None,
) -> None:
    """Check and time Rapt and its peers on this machine's GPU."""
    with bad_input_as_error():
        cases = select_cases(patterns or ())
    if list_only and compare:
        raise CommandError("--list runs nothing, so --compare has nothing to compare; give one of them")
    settings = Bench(
        pipelines=list(dict.fromkeys(pipeline or ())), peers=_choose_peers(peer, peers, cases), with_invariant=invariant
    )
    if list_only:
        rows = [(case.name, case.shape.describe(), ", ".join(filter(settings.has_peer, case.peers))) for case in cases]
        print_table(("case", "shape", "peers"), rows)
        return
    _check_pipelines(pipeline or ())
    if json_path:
        require_file_path("--json", json_path)
    earlier = _read_earlier(compare, cases) if compare else None
    if not torch.cuda.is_available():
        raise CommandError("the benchmark needs a GPU, and PyTorch finds none; `rapt demo` runs on the CPU")
    run = Run(shlex.join(["rapt", *sys.argv[1:]]), describe_environment(settings.device), measure_ceilings())
    is_right = run_and_report(run, cases, settings, json_path)
    if earlier:
        print_comparison(earlier, run)
    if not is_right:
        raise typer.Exit(1)


def _choose_peers(patterns: Sequence[str] | None, with_peers: bool, cases: Sequence[Case]) -> Sequence[str]:
    if not patterns:
        return ("*",) if with_peers else ()
    if not with_peers:
        raise CommandError("--peer chooses peers and --no-peers leaves them all out; give one of them")
    known = sorted({name for case in cases for name in case.peers})
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in known):
            raise CommandError(f"--peer is {pattern!r}, but the chosen cases' peers are: {', '.join(known) or 'none'}")
    return patterns


def _read_earlier(path: Path, cases: Sequence[Case]) -> Record:
    try:
        record = read_record(path)
    except ValueError as error:
        raise CommandError(f"--compare is {path}, which {error}") from error
    if not {case.name for case in cases} & {key.case for key in record.figures}:
        raise CommandError(f"--compare is {path}, which has no result for any of the chosen cases")
    return record


def _check_pipelines(names: Sequence[str]) -> None:
    of_attention = (name for pipeline in registries.FORWARD.impls for name in (pipeline.name, pipeline.backend))
    known = sorted({AUTOMATIC, *of_attention, *Sparse.pipeline_names})
    for name in names:
        if name not in known:
            raise CommandError(f"--pipeline is {name!r}; it must be one of {', '.join(known)}")


def run_and_report(run: Run, cases: Sequence[Case], settings: Bench, json_path: Path | None) -> bool:
    """Prints each suite as it ends, or as far as it got. True unless Rapt was wrong or failed somewhere."""
    print_heading(run)
    file = ResultFile(json_path) if json_path else None
    try:
        _run_suites(run, cases, settings, file)
        run.is_complete = True
        if file:
            file.save_complete(run)
    except BaseException:
        if file and file.progress_path.exists():
            say(f"\nThe results so far are in {file.progress_path}")
        raise
    if file:
        say(f"\nWrote {file.path}")
    ours = (entry for result in run.results for entry in result.entries if not entry.is_peer)
    return not any(entry.status in (Status.WRONG, Status.FAILED) for entry in ours)


def _run_suites(run: Run, cases: Sequence[Case], settings: Bench, file: ResultFile | None) -> None:
    for suite in dict.fromkeys(case.suite for case in cases):
        suite_start = len(run.results)
        try:
            with _progress_bar() as progress:
                done = len({result.case.name for result in run.results})
                bar = progress.add_task(suite, total=len(cases), completed=done)
                for case in (case for case in cases if case.suite == suite):
                    progress.update(bar, description=case.name, refresh=True)
                    run.results += run_case(case, settings)
                    gc.freeze()  # each case ends in a collection, which need not walk the imported libraries again
                    if file:
                        file.save_progress(run)
                    progress.advance(bar)
        except torch.AcceleratorError as error:
            cause = str(error).splitlines()[0]
            where = ", in ".join([case.name, *getattr(error, "__notes__", ())])
            raise CommandError(f"the GPU failed during {where} and cannot go on: {cause}") from error
        finally:
            gc.unfreeze()
            print_suite(run.results[suite_start:], run.ceilings)


def _progress_bar() -> Progress:
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    # No refresh thread: it would take the interpreter lock in the middle of host timings.
    return Progress(*columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal)
