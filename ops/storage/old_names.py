"""Finds the classes and functions that old files name by an internal module.

A pickle or a saved exception holds the module and the name of its class. The first release
stored some of ours under `ops`, whose modules must be free to move. Each is listed here with
a module of `pipeline` that has it.
"""

_CURRENT_NAMES = {
    ("ops.files.example", "encode_example"): ("pipeline", "encode_example"),
    ("ops.files.example", "parse_example"): ("pipeline", "parse_example"),
    ("ops.kernels.padding", "pad_and_stack"): ("pipeline", "pad_and_stack"),
    ("ops.stages.dispatch", "BatcherStats"): ("pipeline.batcher", "BatcherStats"),
    ("ops.stages.time_windows", "LateError"): ("pipeline", "_LateError"),
}


def current_name(module: str, name: str) -> tuple[str, str]:
    """Where a class or function that a file names is found today."""
    return _CURRENT_NAMES.get((module, name), (module, name))
