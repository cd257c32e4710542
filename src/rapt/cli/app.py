"""Puts the commands together, and turns bad input into one line on stderr."""

import re
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import rapt
from rapt.cli.bench import bench
from rapt.cli.demo import demo
from rapt.cli.doctor import doctor
from rapt.cli.explain import explain
from rapt.cli.output import CommandError
from rapt.cli.pipelines import pipelines
from rapt.cli.plan import plan
from rapt.cli.tune import tune
from rapt.cli.warm import warm

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (demo, bench, explain, plan, pipelines, warm, tune, doctor):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """Fast attention kernels for PyTorch, written wholly in Python."""
    if version:
        typer.echo(f"rapt {rapt.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def run(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line and returns its exit status: 1 for a wrong or failed result, 2 for bad input."""
    try:
        return app(arguments, prog_name="rapt", standalone_mode=False) or 0
    except CommandError as error:
        message = str(error)
    except Exception as error:
        # Usage errors are Click's, which some releases of Typer import and others keep a private copy of.
        if not hasattr(error, "format_message"):
            raise
        message = error.format_message()
    # Indented lines are the items of a list, such as each pipeline's reason.
    one_line = " ".join(re.sub(r"(?<!:)\n +", " | ", message).split())
    typer.echo(f"rapt: {one_line}", err=True)
    return 2


def main() -> None:
    sys.exit(run())
