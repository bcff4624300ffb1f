"""Brings a run to rest, so that a checkpoint can read its stages."""

from ops.errors import CheckpointError
from ops.operators.tap import orphans
from ops.runtime.run import Run, Signal


async def pause(run: Run) -> None:
    """Return once no user's function is running. None starts until `run.paused` is cleared."""
    while True:
        run.set_paused(True)
        await Signal(run).until(lambda: not run.calling)
        if not (branches := orphans(run)):
            return
        run.set_paused(False)
        branches[0].start()
        await branches[0].changed.until(branches[0].ready)
        if branches[0].failure is not None:
            raise CheckpointError(
                f"the branch of {branches[0].meter.label} has failed. Read the stream to its "
                "end to get the error."
            )
