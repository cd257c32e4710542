"""python -m tools.performance_page [DOCS]. It reads DOCS/performance/*.json."""

import argparse
from pathlib import Path

from rapt.cli.output import CommandError, require_file_path, write_file
from tools.performance_page.page import DOCS, render
from tools.performance_page.plots import draw_plots
from tools.performance_page.runs import read_runs


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.performance_page")
    parser.add_argument("docs", nargs="?", type=Path, default=DOCS)
    docs = parser.parse_args(arguments).docs
    try:
        runs = read_runs(docs / "performance")
        files = render(runs) | draw_plots(runs)
        for name in files:
            require_file_path("an output", docs / name)
        for name, content in files.items():
            write_file(docs / name, content)
    except CommandError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
