"""Draws a compiled plan, as text or as a Mermaid diagram."""

from collections.abc import Iterator, Mapping

from ops.runtime.chain import profile_of
from ops.runtime.meter import Label
from pipeline.plan import Node


def as_text(node: Node) -> str:
    """One stage a line, sources first. The inputs of a stage that has several are indented."""
    return "\n".join(_lines(node))


def _lines(node: Node) -> Iterator[str]:
    if len(node.inputs) == 1:
        yield from _lines(node.inputs[0])
    else:
        for each in node.inputs:
            for number, line in enumerate(_lines(each)):
                yield ("| " if number else "+ ") + line
    yield _describe(node)


def as_mermaid(node: Node) -> str:
    """A flowchart with one box for each stage."""
    lines: list[str] = []

    def draw(node: Node) -> str:
        inputs = [draw(each) for each in node.inputs]
        box = f"s{len(lines)}"
        lines.append(f'    {box}["{_escape(_describe(node))}"]')
        lines.extend(f"    {each} --> {box}" for each in inputs)
        return box

    draw(node)
    return "\n".join(["flowchart TD", *lines])


def _escape(text: str) -> str:
    """Spell as entities all that Mermaid, Markdown or HTML could take for anything but text."""
    return "".join(c if c.isalnum() or c in " ,.=+()_" else f"#{ord(c)};" for c in text)


def _describe(node: Node) -> str:
    if node.build is not None:
        return " ".join(filter(None, [_name(node.label), _list(node.arguments, node.tuning)]))
    executor = node.steps[0].executor
    if node.steps[0].function.is_async:
        executor = "task"
    elif executor == "auto":
        executor = "auto, now " + ("inline" if profile_of(node.steps).cheap else "thread")
    fused = "fused, " if len(node.steps) > 1 else ""
    return " + ".join(_name(step.label) for step in node.steps) + f" [{fused}{executor}]"


def _name(label: Label) -> str:
    return label.name if label.name.isprintable() else repr(label.name)


def _list(*groups: Mapping[str, object]) -> str:
    shown = [
        f"{key}={value!r}"
        for group in groups
        for key, value in group.items()
        if value is not None and value is not False
    ]
    return f"[{', '.join(shown)}]" if shown else ""
