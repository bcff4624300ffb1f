"""When a sink or a file writer that has nothing to write stops for a checkpoint all the same."""

from ops.runtime.run import Run

CHECKPOINT_SECONDS = 1.0
"""How long messages that gave no element wait for the checkpoint that lets them be acknowledged."""


def skips_checkpoints(run: Run) -> bool:
    """Whether a checkpoint would be left out now, because a failure is on its way to the writer."""
    graph = run.graph()
    return run.is_durable and graph is not None and graph.has_failure_on_its_way()


def checkpoint_delay(run: Run, seconds: float) -> float:
    """`seconds`, or more while checkpoints are left out: the writer would ask without a pause."""
    return max(seconds, CHECKPOINT_SECONDS) if skips_checkpoints(run) else seconds
