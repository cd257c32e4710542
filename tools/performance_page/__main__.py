"""python -m tools.performance_page [RESULTS [PAGE]]. The plots go beside the results."""

import argparse
import os
from pathlib import Path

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
    draw_plots(run, paths.results.parent)
    paths.page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
