"""The outline of a plan: what a checkpoint records of it, and must agree with on resuming."""

from collections.abc import Iterable, Mapping, Set
from itertools import zip_longest
from typing import Any, NamedTuple

from ops.checkpoint import version1
from ops.plan import FUNCTION, Op, describe_all


class Outlined(NamedTuple):
    """One operator of the user's, before any rewrite."""

    name: str
    inputs: int
    arguments: dict[str, str]


def outline(ops: Iterable[Op]) -> list[Outlined]:
    """The outline of a plan, given its operators with inputs first."""
    return list(map(_outlined, ops))


def difference(
    saved: list[Any], ops: Iterable[Op], ignored: Mapping[Op, Set[str]] | None = None
) -> str | None:
    """Why the plan is not the one with the `saved` outline, of either version; or `None`.

    `ignored` has the arguments of some operators that may differ.
    """
    for entry, op in zip_longest(saved, ops):
        if entry is None or op is None:
            return _other_operator(entry and _read(entry).name, op.label.name if op else None)
        if isinstance(entry, str) and entry == version1.outline_line(op):
            continue
        theirs = _read(entry)
        ours = _read(version1.outline_line(op)) if isinstance(entry, str) else _outlined(op)
        if isinstance(entry, str):
            theirs.arguments.update(version1.without_secrets(theirs.arguments, ours.arguments))
        if theirs.name != ours.name:
            return _other_operator(theirs.name, ours.name)
        if theirs.inputs != ours.inputs:
            return f"its {ours.name} has {theirs.inputs} inputs, and this one's has {ours.inputs}"
        for key in sorted({*theirs.arguments, *ours.arguments} - (ignored or {}).get(op, set())):
            was, now = theirs.arguments.get(key), ours.arguments.get(key)
            renamed = all(text and text.startswith(FUNCTION) for text in (was, now))
            if was != now and not (renamed and op.label.named):
                advice = _IF_RENAMED if renamed else ""
                return f"its {ours.name} has {key}={was}, and this one's has {key}={now}{advice}"
    return None


_IF_RENAMED = ". If only a function was renamed, give its operator the old name with name="


def _other_operator(theirs: str | None, ours: str | None) -> str:
    same_kind = theirs and ours and theirs.partition("(")[0] == ours.partition("(")[0]
    advice = _IF_RENAMED if same_kind else ""
    return f"it has {theirs or 'nothing'} where this one has {ours or 'nothing'}{advice}"


def _outlined(op: Op) -> Outlined:
    return Outlined(op.label.name, len(op.inputs), describe_all(op.arguments()))


def _read(entry: Any) -> Outlined:
    return Outlined(*(version1.parse_line(entry) if isinstance(entry, str) else entry))
