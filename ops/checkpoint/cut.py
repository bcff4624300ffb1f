"""Brings a run to rest, so that its stages can be read at one moment."""

from ops.errors import CheckpointError
from ops.runtime import Run, Signal


async def hold_calls(run: Run) -> None:
    """Return once no user's function is running. None starts until the hold is lifted."""
    while True:
        run.calls.hold(True)
        await Signal(run).until(lambda: not run.calls.running)
        # A branch whose tap has stopped is in no stage's state, so it has to finish its work.
        if (branch := next((b for b in run.branches if b.orphaned and not b.ended), None)) is None:
            return
        run.calls.hold(False)
        branch.start()
        await branch.changed.until(branch.ready)
        if branch.failure is not None:
            raise CheckpointError(
                f"the branch of {branch.meter.label} has failed. Read the stream to its "
                "end to get the error."
            )
