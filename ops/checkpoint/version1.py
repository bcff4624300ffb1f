"""What it takes to resume a checkpoint of version 1. None of this may change.

Its stages' states are read as they are. The names of classes that it may hold are in
`ops.storage.old_names`, as cache files hold them too.
"""

import re

from ops.calls import Function
from ops.plan import FUSE_STEPS, GATHER_ROWS, Op
from ops.urls import shown

REWRITES = frozenset({FUSE_STEPS, GATHER_ROWS})
"""Those that give the stages which version 1 had. It did not record them."""

_RECORDED = (
    "batch_size|block_length|boundaries|buffer_size|collate|columns|compression|count|"
    "cycle_length|decimal|delimiter|drop_remainder|encoding|footer_bytes|fractions|header_bytes|"
    "in_file|index|key|lateness|length|max_size|na_values|num_shards|numeric|on_error|on_late|"
    "output_signature|part|path|paths|record_bytes|rerandomize_each_iteration|reshuffle|rows|"
    "rows_per_file|seconds|seed|shift|size|sizes|skip_rows|start|step|stop|stop_on_empty_dataset|"
    "stride|weights|window_size"
)
"""The arguments that it compared. An operator's others are not held against it."""

_PATHS = re.compile(r"'(?P<first>.*?)(?: and (?P<more>\d+) more \(\w+\))?'")

_NAMED_THEIR_FUNCTIONS = ("batch", "filter", "map", "padded_batch", "random_map")


def outline_line(op: Op) -> str:
    """The line that version 1 had for this operator."""
    words = [op.label.name, f"inputs={len(op.inputs)}"]
    for key, value in sorted(op.arguments().items()):
        if key in ("on_error", "on_late"):  # Only whether there was such a function.
            value = value is not None
        elif isinstance(value, Function):
            value = value.name if op.label.operator in _NAMED_THEIR_FUNCTIONS else None
        if key in _RECORDED.split("|") and value is not None and value is not False:
            words.append(f"{key}={value!r}")
    return " ".join(words)


def parse_line(line: str) -> tuple[str, int, dict[str, str]]:
    """The name, the number of inputs and the arguments in a line, for a message."""
    name, _, rest = line.partition(" inputs=")
    inputs, *arguments = re.split(f" ({_RECORDED})=", rest)
    return name, int(inputs), dict(zip(arguments[::2], arguments[1::2], strict=True))


def without_secrets(theirs: dict[str, str], ours: dict[str, str]) -> dict[str, str]:
    """The arguments of a line, with paths as they are recorded now.

    Version 1 kept more of a URL: a user's name, and the query of any but a web address. For several
    files, that also went into a checksum, which then cannot be compared.
    """
    key = "path" if "path" in theirs else "paths"
    was, now = [_PATHS.fullmatch(arguments.get(key, "")) for arguments in (theirs, ours)]
    if was and now and was["first"] != shown(was["first"]) == now["first"]:
        return theirs | {key: ours[key]} if was["more"] == now["more"] else theirs
    return theirs
