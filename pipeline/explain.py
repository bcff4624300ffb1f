"""Draws a compiled plan, as text or as a Mermaid diagram."""

import re
from collections.abc import Iterator, Mapping

from ops.calls.chain import profile_of
from ops.runtime.meter import Label
from ops.runtime.tuner import AUTOTUNE
from pipeline.plan import Node

# All that Mermaid, Markdown or HTML could take for anything but text.
_MARKUP = re.compile(
    r"""
    [^\w ,.=+()]
    | ^[ +\d]                       # At the start, a list or a block of code.
    | (?<![^\W_])_ | _(?![^\W_])    # Emphasis, unless within a word.
    | \.(?!\d)                      # A link.
    | (?<=direction)[ ]             # Mermaid's keyword, even between quotes.
    """,
    re.VERBOSE,
)


def as_text(node: Node) -> str:
    """One stage a line, sources first. Several inputs, and a tap's branch, are indented."""
    return "\n".join(_lines(node))


def _lines(node: Node) -> Iterator[str]:
    inputs, branch = _sides(node)
    if len(inputs) == 1:
        yield from _lines(inputs[0])
    else:
        for each in inputs:
            for number, line in enumerate(_lines(each)):
                yield ("| " if number else "+ ") + line
    yield _describe(node)
    if branch is not None:
        yield from ("> " + line for line in _lines(branch))


def _sides(node: Node) -> tuple[tuple[Node, ...], Node | None]:
    """What feeds `node`, and the branch that it feeds."""
    if node.label.operator == "tap":
        return node.inputs[:1], node.inputs[1]
    return node.inputs, None


def as_mermaid(node: Node) -> str:
    """A flowchart with one box for each stage."""
    lines: list[str] = []

    def draw(node: Node, tap: str) -> str:
        inputs, branch = _sides(node)
        boxes = [draw(each, tap) for each in inputs]
        box = f"s{len(lines)}"
        text = _MARKUP.sub(lambda found: f"#{ord(found[0])};", _describe(node))
        lines.append(f'    {box}["{text}"]')
        lines.extend(f"    {each} --> {box}" for each in boxes)
        if node.label.operator == "tapped":
            lines.append(f"    {tap} -.-> {box}")
        if branch is not None:
            draw(branch, box)
        return box

    draw(node, "")
    return "\n".join(["flowchart TD", *lines])


def _describe(node: Node) -> str:
    if node.build is not None:
        tuning = {k: "AUTOTUNE" if v == AUTOTUNE else v for k, v in node.tuning.items()}
        return " ".join(filter(None, [_name(node.label), _list(node.arguments, tuning)]))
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
        f"{key}={value if isinstance(value, str) and value.isidentifier() else repr(value)}"
        for group in groups
        for key, value in group.items()
        if value is not None and value is not False
    ]
    return f"[{', '.join(shown)}]" if shown else ""
