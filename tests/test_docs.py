"""Runs the examples of the manual. A page's blocks share a namespace, and may use `await`.

A page is skipped if it imports PyTorch or one of the libraries around it, and that is missing. A
page that reads a server's address from the environment gets a server, or is skipped if there is
none to start.
"""

import ast
import asyncio
import inspect
import re
import sys
import types
from pathlib import Path

import pytest

import pipeline

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
OPTIONAL = re.compile(
    r"^\s*(?:import|from) (?:pipeline\.)?(torch|lightning|datasets|transformers)\b", re.MULTILINE
)


def name_of(page):
    return page.name


@pytest.mark.filterwarnings("ignore:::lightning")  # Its hints, and its use of deprecated names.
@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name_of)
def test_the_examples_run(page, tmp_path, monkeypatch, serve):
    text, module = page.read_text(), types.ModuleType("__main__")
    examples = "".join(BLOCK.findall(text))
    for library in OPTIONAL.findall(examples):
        pytest.importorskip(library)
    serve(examples)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module.__name__, module)

    with asyncio.Runner() as runner:
        for block in BLOCK.finditer(text):
            source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            code = compile(source, str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(result := eval(code, vars(module))):
                runner.run(result)
        assert not asyncio.all_tasks(runner.get_loop())


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", BLOCK.sub("", page.read_text()))

    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_operator():
    reference = (ROOT / "docs" / "operators.md").read_text()
    methods = [name for name in dir(pipeline.Dataset) if not name.startswith("_")]

    assert [name for name in methods if not re.search(rf"`{name}\b", reference)] == []
