"""The Python examples in the README and the docs run. A page's examples share one namespace, in order."""

import re
from pathlib import Path

import pytest
import torch

import rapt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Each is padded with blank lines, so that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    blocks = re.finditer(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


def needs_gpu(example):
    return "cuda" in example and "torch.cuda.is_available()" not in example


def run(page, sources):
    namespace = {"__name__": "__main__"}
    for source in sources:
        exec(compile(source, page, "exec"), namespace)


def pages_with(text):
    return [pytest.param(page, id=page.name) for page in PAGES if any(text in source for source in examples(page))]


@pytest.mark.parametrize("page", pages_with("rapt"))
def test_examples_run_on_the_cpu(page, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("RAPT_CHECK", "1")
    run(page, [source for source in examples(page) if not needs_gpu(source)])


@pytest.mark.gpu
@pytest.mark.parametrize("page", pages_with("cuda"))
def test_examples_run_on_a_gpu(page):
    """Up to the end of the last section that names the GPU: each later one would compile kernels of its own."""
    text = page.read_text(encoding="utf-8")
    sources = examples(page)
    last_line = max(source.count("\n") for source in sources if "cuda" in source)
    headings = [number for number, line in enumerate(text.splitlines()) if line.startswith("## ")]
    end = min((number for number in headings if number > last_line), default=text.count("\n"))
    run(page, [source for source in sources if source.count("\n") <= end])
    torch.cuda.synchronize()


def test_every_public_name_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    names = [*rapt.__all__, *(f"schedule.{name}" for name in rapt.schedule.__all__)]
    assert [name for name in names if not re.search(rf"\brapt\.{re.escape(name)}\b", text)] == []
