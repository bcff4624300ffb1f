"""Internal names that files of version 1 hold, and the public names that they stand for.

Today's files name only `pipeline`, so that the modules of `ops` are free to move.
"""

_PUBLIC_NAMES = {
    ("ops.kernels.padding", "pad_and_stack"): "pad_and_stack",
    ("ops.stages.time_windows", "LateError"): "_LateError",
}


def current_name(module: str, name: str) -> tuple[str, str]:
    """Where a class or function that a file names is found today."""
    public = _PUBLIC_NAMES.get((module, name))
    return (module, name) if public is None else ("pipeline", public)
