"""Draws a compiled plan, as text, as HTML or as a Mermaid diagram."""

import re

from ops.errors import printable_name
from ops.plan.op import Op
from ops.runtime import Label

_LINES_AT_EACH_END = 30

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


def as_text(root: Op) -> str:
    """One primitive a line, sources first. Several inputs, and a tap's branch, are indented."""
    blocks: list[list[str]] = []
    notes = _where_rows_are_made(root)
    for op in root.walk():
        inputs = [blocks.pop() for _ in op.inputs][::-1]
        feeds, branches = inputs[: len(op.feeds)], inputs[len(op.feeds) :]
        if len(feeds) == 1:
            lines = feeds[0]
        else:
            lines = [("| " if i else "+ ") + line for each in feeds for i, line in enumerate(each)]
        lines.append(_line(op, notes))
        lines += ["> " + line for branch in branches for line in branch]
        blocks.append(lines)
    return "\n".join(blocks[0])


def as_html(root: Op, spec: object) -> str:
    """The text, and the spec of an element if that is known. A long plan loses its middle."""
    import html  # Not at the top, so that importing stays quick.

    lines = as_text(root).split("\n")
    if (hidden := len(lines) - 2 * _LINES_AT_EACH_END) > 1:
        lines[_LINES_AT_EACH_END:-_LINES_AT_EACH_END] = [f"... {hidden:,} more: see explain()"]
    heading = "" if spec is None else html.escape(f" of {spec!r}")
    body = html.escape("\n".join(lines))
    # All within `pre`, where a notebook does not take dollar signs for mathematics.
    return f"<pre><b>Dataset</b>{heading}\n{body}</pre>"


def as_mermaid(root: Op) -> str:
    """A flowchart with one box for each primitive."""
    lines = ["flowchart TD"]
    drawn: list[str] = []
    latest: dict[Op, str] = {}
    notes = _where_rows_are_made(root)
    for number, op in enumerate(root.walk()):
        inputs = [drawn.pop() for _ in op.inputs][::-1]
        box = latest[op] = f"s{number}"
        text = _MARKUP.sub(lambda found: f"#{ord(found[0])};", _line(op, notes))
        lines.append(f'    {box}["{text}"]')
        lines += [f"    {each} --> {box}" for each in inputs[: len(op.feeds)]]
        # An operator that has a branch names in a field the source that it feeds there.
        fed = [value for value in vars(op).values() if isinstance(value, Op)]
        lines += [f"    {box} -.-> {latest[source]}" for source in fed]
        drawn.append(box)
    return "\n".join(lines)


def _where_rows_are_made(root: Op) -> dict[Op, str]:
    """A note for each source that could give blocks of columns, but makes rows."""
    notes = {}
    unvisited: list[tuple[Op, str | None]] = [(root, "the consumer takes them")]
    while unvisited:
        op, reason = unvisited.pop()
        is_source = not op.inputs or op.makes_columns
        if reason and op.properties.columns and is_source:
            notes[op] = f"makes rows, as {reason}"
        if is_source or not (op.properties.columns and op.keeps_columns):
            reason = op.why_rows()
        unvisited += [(each, reason) for each in op.inputs]
    return notes


def _line(op: Op, notes: dict[Op, str]) -> str:
    labels, details = op.explained()
    details += [notes[op]] if op in notes else []
    return " + ".join(map(_name, labels)) + (f" [{', '.join(details)}]" if details else "")


def _name(label: Label) -> str:
    name = printable_name(label.name)
    return f"{name}: {label.part}" if label.part else name
