"""`rapt pipelines`: what each pipeline takes, and where."""

from typing import Annotated

import typer

from rapt.cli.output import bad_input_as_error, print_table, say
from rapt.problem.hardware import TARGETS, named_hardware
from rapt.tuning.support import CONDITIONS_HEADER, SUPPORT_HEADER, hopper_conditions, support_rows


def pipelines(
    target: Annotated[str | None, typer.Option(help=f"One of {', '.join(TARGETS)}. Default: all.")] = None,
) -> None:
    """List the pipelines, best first, with the GPUs, dtypes, head dims and features that each takes."""
    with bad_input_as_error():
        machines = TARGETS.values() if target is None else [named_hardware(target)]
    print_table(SUPPORT_HEADER, support_rows(machines))
    if any(hardware.arch == "sm90" for hardware in machines):
        say()
        print_table(CONDITIONS_HEADER, hopper_conditions())
