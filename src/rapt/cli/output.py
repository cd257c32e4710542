"""How every command prints tables, writes files and reports bad input."""

import os
import shutil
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
    target = Path(os.path.realpath(path))
    try:
        is_folder, is_file, exists = path.is_dir(), path.is_file(), path.exists()
    except OSError as error:
        raise CommandError(f"{option} is {path}: {error.strerror}") from error
    if exists and not is_file:
        raise CommandError(
            f"{option} is {path}, {'a folder' if is_folder else 'a device or a pipe'}; it must name a file"
        )
    if not target.parent.is_dir():
        raise CommandError(f"{option} is {path}, but the folder {target.parent} does not exist")
    for needed in (target, target.parent) if exists else (target.parent,):
        if not os.access(needed, os.W_OK):
            raise CommandError(f"{option} is {path}, but {needed} is read-only")


def write_file(path: Path, content: str | bytes) -> None:
    """A reader sees the old file or the new one, whole, whatever happens meanwhile."""
    target = Path(os.path.realpath(path))  # a link keeps pointing at the file
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error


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
