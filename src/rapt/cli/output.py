"""How every command prints tables and reports bad input."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

UNLIMITED_WIDTH = 10_000


class CommandError(Exception):
    """The command cannot do what was asked; the message names the cause."""


@contextmanager
def bad_input_as_error() -> Iterator[None]:
    """Rapt raises these two for bad arguments, and here the arguments are the user's flags."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise CommandError(str(error)) from error
    except RuntimeError as error:
        if "overflow" not in str(error):
            raise
        raise CommandError(f"these sizes are too large for a tensor: {error}") from error


def require_file_path(option: str, path: Path) -> None:
    """Fails before the work is done, not after."""
    try:
        is_folder = path.is_dir()
    except OSError as error:
        raise CommandError(f"{option} is {path}: {error.strerror}") from error
    if is_folder:
        raise CommandError(f"{option} is {path}, a folder; it must name a file")
    if not path.parent.is_dir():
        raise CommandError(f"{option} is {path}, but the folder {path.parent} does not exist")


def say(text: str = "") -> None:
    print(text, flush=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Collection[str] = ()) -> None:
    """Never shortens or folds a cell, whatever the width of the terminal. Columns with no content are left out."""
    shown = [index for index in range(len(header)) if any(row[index] for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index in shown:
        table.add_column(header[index], justify="right" if header[index] in numeric else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(row[index] for index in shown))
    Console(width=UNLIMITED_WIDTH, markup=False, highlight=False, emoji=False).print(table)


def microseconds(time_us: float | None) -> str:
    if time_us is None:
        return ""
    return f"{time_us:,.1f}" if time_us < 1000 else f"{time_us:,.0f}"
