"""`rapt tune`: find the fastest tiles for some shapes on this machine's GPU, and write them to a table."""

from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from rapt.bench.results import describe_environment
from rapt.cli.output import (
    CommandError,
    bad_input_as_error,
    microseconds,
    print_table,
    require_file_path,
    say,
    write_file,
)
from rapt.cli.shape_flags import Kind, ShapeFlags, with_shape_flags
from rapt.dispatch.tables import VARIABLE, Table, checked_tiles, read_table
from rapt.ops import registries
from rapt.problem.hardware import Hardware, device_hardware
from rapt.problem.spec import Addressing
from rapt.tuning.search import Search, check_tunable, lookahead_gain, search, winners

KV_LENS_HELP = (
    "Keys of each request, new tokens included: '128k 127x1k'. Repeat it to tune for several batches at once."
)


@with_shape_flags(without=("dropout", "deterministic", "invariant", "target"))
def tune(
    flags: ShapeFlags,
    kv_lens: Annotated[list[str], typer.Option(help=KV_LENS_HELP)],
    kind: Kind = Addressing.DENSE,
    output: Annotated[Path | None, typer.Option(help="The table to make or add to. Default: only print.")] = None,
) -> None:
    """Check and time each tile of a shape's forward pipeline on this machine's GPU, and keep the fastest."""
    if output:
        require_file_path("--output", output)
    with bad_input_as_error():
        shapes = [flags.shape(kind, lengths) for lengths in kv_lens]
        device = _gpu()
        hardware = device_hardware(device)
        for shape in shapes:
            check_tunable(shape, hardware, flags.pipeline)
        if output:
            _earlier_entries(output, hardware)

    searches = []
    for shape in shapes:
        try:
            searches.append(search(shape, device, flags.pipeline, _show_progress))
        except (torch.AcceleratorError, torch.OutOfMemoryError) as error:
            raise CommandError(f"the GPU failed on {shape.describe()}: {str(error).splitlines()[0]}") from error
        _print_search(searches[-1])
    best = winners(searches)
    for (name, _), tile in best.items():
        say(f"Best for {name}: {', '.join(f'{field} {value}' for field, value in tile._asdict().items())}")
    if output and best:
        _save(output, hardware, device, {key: tile._asdict() for key, tile in best.items()})
    any_wrong = any(outcome.is_wrong for found in searches for outcome in found.outcomes.values())
    if any_wrong or any(found.key not in best for found in searches):
        raise typer.Exit(1)


def _gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise CommandError("tuning needs a GPU, and PyTorch finds none")
    device = torch.device("cuda", torch.cuda.current_device())
    if not device_hardware(device).is_gpu:
        raise CommandError("TRITON_INTERPRET is set, and the interpreter's times mean nothing; unset it")
    return device


def _earlier_entries(path: Path, hardware: Hardware) -> dict[Any, dict[str, int]]:
    """Raises for any file but a sound table of this GPU, so that no other is overwritten."""
    if not path.exists():
        return {}
    try:
        table = read_table(path)
        if table.arch != hardware.arch:
            raise ValueError(f"the tuning table {path} is for {table.arch}, and this GPU is {hardware.arch}")
        checked_tiles(path, table, registries.FORWARD.impls, hardware)
    except ValueError as error:
        raise CommandError(f"{error}; delete it, or give another --output") from error
    return table.entries


def _save(path: Path, hardware: Hardware, device: torch.device, entries: dict[Any, dict[str, int]]) -> None:
    table = Table(hardware.arch, _earlier_entries(path, hardware) | entries, describe_environment(device))
    write_file(path, table.to_text())
    say(f"Wrote {path}. Rapt uses it if {VARIABLE} names it.")


def _show_progress(number: int, count: int) -> None:
    typer.echo(f"\rCompiling and checking tile {number} of {count}", err=True, nl=number == count)


def _print_search(found: Search) -> None:
    default = next(iter(found.outcomes))
    rows = [
        (*map(str, tile), microseconds(outcome.time_us), outcome.fault or ("default" if tile == default else ""))
        for tile, outcome in sorted(found.outcomes.items(), key=lambda item: item[1].time_us or float("inf"))
    ]
    say(f"{found.shape.describe()}; {found.key[0]}\n")
    print_table((*default._fields, "us", "note"), rows, numeric=(*default._fields, "us"))
    if gain := lookahead_gain(found):
        say(f"\nWithout lookahead, the default tile takes {gain:.2f} times as long.")
    say()
