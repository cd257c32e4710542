"""`rapt plan`: how the device planner deals a batch out to the GPU's workers."""

import statistics
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from rapt.bench.cases import Shape
from rapt.bench.inputs import make_inputs
from rapt.cli.lengths import parse_length
from rapt.cli.output import CommandError, bad_input_as_error, print_table, require_file_path, say
from rapt.cli.plan_plot import check_plot_file, draw_loads
from rapt.cli.shape_flags import KvLens, ShapeFlags, with_shape_flags
from rapt.kernels.common.tiling import most_tiles
from rapt.kernels.passes.host_planner import Item, plan_on_host
from rapt.kernels.passes.prefixes.host import groups_on_host
from rapt.ops import registries
from rapt.problem.spec import Addressing

DEFAULT_PLOT = Path("plan.png")
# Each is listed in Python. A step of a million tokens with 128 heads has half as many.
MAX_TILES = 1 << 22


@with_shape_flags(without=("softcap", "bias", "dropout", "deterministic"))
def plan(
    flags: ShapeFlags,
    kv_lens: KvLens,
    shared: Annotated[str | None, typer.Option(help="Keys with which every request begins, such as 32k.")] = None,
    plot: Annotated[bool, typer.Option("--plot", help="Draw each worker's load into FILE.")] = False,
    # An argument, because an option cannot both stand alone and take a value.
    file: Annotated[Path | None, typer.Argument(help=f"Where --plot draws. Default: {DEFAULT_PLOT}.")] = None,
) -> None:
    """Show how a paged batch is dealt out to the GPU's workers. Needs no GPU."""
    if file and not plot:
        raise CommandError(
            f"unexpected argument {str(file)!r}; put a list of lengths in quotes, and a file after --plot"
        )
    plot_path = file or DEFAULT_PLOT
    if plot:
        require_file_path("--plot", plot_path)
        check_plot_file(plot_path)
    with bad_input_as_error():
        shape, hardware = flags.shape(Addressing.PAGED, kv_lens), flags.hardware()
        if shared is not None:
            shape = _with_shared_keys(shape, parse_length("--shared", shared))
        call = make_inputs(shape, "meta").attention_call(invariant=flags.invariant)
        selection = registries.FORWARD.select(call.problem, hardware, flags.pipeline)
    tiling = getattr(selection.config, "tiling", None)
    if tiling is None:
        raise CommandError(f"{selection.impl.name} has no workers to plan for; choose a GPU target and pipeline")
    if (tiles := most_tiles(selection.problem, tiling)) > MAX_TILES:
        raise CommandError(f"this batch has about {tiles:,} tiles; rapt plan shows at most {MAX_TILES:,}")
    step = selection.problem, tiling, shape.q_lens, shape.kv_lens
    groups = groups_on_host(*step, shape.shared_keys)
    workers = plan_on_host(*step, groups)

    subject = f"{selection.impl.name} on {hardware.arch}"
    say(shape.describe())
    say(f"{subject}: {len(workers)} workers, tiles of {tiling.rows} rows, blocks of {tiling.keys} keys\n")
    _print_loads(workers)
    for group in groups:
        say(f"{len(group.members):,} requests read their first {group.blocks * tiling.keys:,} keys together.")
    if shared is not None and not groups:
        say("No prefix is read together: it would not pay here, or the options rule it out.")
    if plot:
        draw_loads(workers, f"{shape.describe()}\n{subject}", plot_path)
        say(f"Wrote {plot_path}")


def _with_shared_keys(shape: Shape, keys: int) -> Shape:
    for request, (q_len, kv_len) in enumerate(zip(shape.q_lens, shape.kv_lens, strict=True)):
        if keys > kv_len - q_len:
            raise ValueError(f"--shared is {keys}, but request {request} has {kv_len - q_len} keys before its new ones")
    return replace(shape, shared_keys=keys - keys % shape.page_size)


def _print_loads(workers: list[list[Item]]) -> None:
    loads = [sum(item.cost for item in items) for items in workers]
    heaviest = max(loads)
    rows = [
        (
            str(worker),
            str(len(items)),
            str(sum(item.is_split for item in items)),
            str(sum(item.is_stream for item in items)),
            f"{sum(item.end_block - item.first_block for item in items):,}",
            f"{load:,}",
            "#" * (round(30 * load / heaviest) if heaviest else 0),
        )
        for worker, (items, load) in enumerate(zip(workers, loads, strict=True))
    ]
    header = ("worker", "items", "split", "streaming", "key blocks", "cost", "load")
    print_table(header, rows, numeric=header[:-1])
    say("\nA split item is part of a tile's keys; a streaming item is bound by memory, as decode is.")
    mean = statistics.fmean(loads)
    balance = f"; the busiest has {heaviest / mean:.3f} times the mean cost" if mean else ""
    say(f"{sum(map(len, workers)):,} items on {sum(map(bool, workers))} of {len(workers)} workers{balance}.")
