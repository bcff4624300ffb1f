"""Runs the examples of the manual, and follows its links.

A page's blocks share a namespace, and may use `await`. A page is skipped if it imports PyTorch or
one of the libraries around it, and that is missing. A page that reads a server's address from the
environment gets a server, or is skipped if there is none to start.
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
FENCE = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!https?:)([^)]+)\)")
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


def prose_of(page):
    return FENCE.sub("", page.read_text())


def anchors_of(page):
    """The anchors of the headings, but for those that GitHub and MkDocs would spell differently."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {anchor for anchor in anchors if "--" not in anchor and anchor.isascii()}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=name_of)
def test_links_lead_somewhere(page):
    links = LINK.findall(prose_of(page))
    examples = re.findall(r"`(examples/\w+\.py)`", prose_of(page))

    assert [link for link in links if not leads_somewhere(page, link)] == []
    assert [example for example in examples if not (ROOT / example).exists()] == []


def test_the_index_and_the_navigation_list_every_page_in_one_order():
    indexed = ["index.md", *LINK.findall(prose_of(ROOT / "docs" / "index.md"))]
    navigation = re.findall(r"^ +- (\S+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)

    assert sorted(indexed) == [page.name for page in PAGES]
    assert navigation == indexed


def test_the_reference_has_every_operator():
    reference = (ROOT / "docs" / "operators.md").read_text()
    methods = [name for name in dir(pipeline.Dataset) if not name.startswith("_")]

    assert [name for name in methods if not re.search(rf"`{name}\b", reference)] == []
