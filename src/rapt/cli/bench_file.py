"""Where `rapt bench --json` keeps a run, while it lasts and once it is complete."""

from itertools import count
from pathlib import Path

from rapt.bench.results import Run
from rapt.cli.output import write_file


class ResultFile:
    """A file that is already there is replaced only by a complete run. Until then the results go beside it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.progress_path = _unused_sibling(path) if path.exists() else path

    def save_progress(self, run: Run) -> None:
        write_file(self.progress_path, run.to_text())

    def save_complete(self, run: Run) -> None:
        write_file(self.path, run.to_text())
        if self.progress_path != self.path:
            self.progress_path.unlink(missing_ok=True)


def _unused_sibling(path: Path) -> Path:
    """run.partial.json for run.json; run.partial-2.json if an earlier run left that, and so on."""
    names = (f"{path.stem}.partial{f'-{number}' if number > 1 else ''}{path.suffix}" for number in count(1))
    return next(sibling for sibling in map(path.with_name, names) if not sibling.exists())
