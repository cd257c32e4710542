"""python -m tools.performance_page [RESULTS [PAGE]]. The plots go beside the results."""

import argparse
import os
from pathlib import Path

from rapt.cli.output import CommandError, require_file_path, write_file
from tools.performance_page.page import PAGE, RESULTS, render
from tools.performance_page.plots import draw_plots
from tools.performance_page.runs import read_run


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.performance_page")
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS)
    parser.add_argument("page", nargs="?", type=Path, default=PAGE)
    paths = parser.parse_args(arguments)
    try:
        run = read_run(paths.results)
    except ValueError as error:
        parser.error(f"{paths.results} {error}")
    text = render(run, Path(os.path.relpath(paths.results, paths.page.parent)))
    files = {paths.results.with_name(name): plot for name, plot in draw_plots(run).items()} | {
        paths.page: text.encode()
    }
    try:
        for path in files:
            require_file_path("an output", path)
            if path.exists() and path.samefile(paths.results):
                parser.error(f"{path} is the result file, which would be lost")
        for path, content in files.items():
            write_file(path, content)
    except CommandError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
