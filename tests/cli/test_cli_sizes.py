"""Sizes and files that would exhaust the host's memory are refused before they are spelt out."""

import tracemalloc

import pytest
import torch

from rapt.cli.app import run
from rapt.cli.lengths import MAX_REQUESTS, parse_lengths
from rapt.cli.plan_plot import MOST_BOXES_A_BAR, draw_loads
from rapt.dispatch.tables import read_table
from rapt.kernels.passes.host_planner import Item

MOST_BYTES = 200 << 20


@pytest.fixture(autouse=True)
def _little_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    tracemalloc.start()
    yield
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < MOST_BYTES


@pytest.fixture
def huge(tmp_path):
    """4 GiB that take no room on disk."""
    with (path := tmp_path / "huge").open("wb") as file:
        file.truncate(4 << 30)
    return path


@pytest.mark.parametrize("command", ["explain paged", "explain varlen", "explain dense", "plan", "tune paged"])
@pytest.mark.parametrize("lengths", ["8000x1", "8000x0"])
def test_too_many_requests(command, lengths, capsys):
    assert run([*command.split(), "--kv-lens", lengths, "--batch", "65536"]) == 2
    assert "make 524,288,000 requests; a batch may have up to 1,048,576" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    ["explain --kv-lens", "explain --q-lens", "plan --kv-lens", "tune --kv-lens", "explain --window"],
)
def test_a_huge_file_of_lengths(command, huge, capsys):
    assert run([*command.split(), f"@{huge}"]) == 2
    assert "is over 32 MiB" in capsys.readouterr().err


def test_a_huge_file_of_results_or_of_tuning(huge, capsys):
    assert run(["bench", "--compare", str(huge)]) == 2
    assert "is over 64 MiB" in capsys.readouterr().err
    with pytest.raises(ValueError, match="is over 64 MiB"):
        read_table(huge)


@pytest.mark.parametrize(("cell", "cause"), [("77\n", "more than 2,097,152 lines"), ("77,", "more than 1,048,576")])
def test_a_smaller_file_with_too_many_lengths(cell, cause, tmp_path):
    (path := tmp_path / "lengths").write_text(cell * 8 * MAX_REQUESTS)
    with pytest.raises(ValueError, match=cause):
        parse_lengths("--kv-lens", f"@{path}")


def test_a_plot_joins_items_that_are_too_thin_to_see(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: drawn.append(figure.axes[0]))
    item = Item(0, 0, 0, 0, 1, is_split=False, is_stream=True, cost=3)
    draw_loads([[item] * 100 * MOST_BOXES_A_BAR, [item] * 2], "title", tmp_path / "plan.png")
    tops = [box.vertices[:, 1].max() for box in drawn[0].collections[0].get_paths()]
    assert tops == [300 * MOST_BOXES_A_BAR, 3, 6]
