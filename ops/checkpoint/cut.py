"""Brings a run to rest, so that its stages can be read at one moment."""

import asyncio

from ops.errors import CheckpointError
from ops.runtime import Run, Signal


async def hold_calls(run: Run) -> None:
    """Return once every stage can be read. No call starts until the hold is lifted."""
    while True:
        run.calls.hold(True)
        await _wait_for_calls(run)
        # A branch whose tap has stopped is in no stage's state, so it has to finish its work.
        if (branch := next((b for b in run.branches if b.orphaned and not b.ended), None)) is None:
            return
        run.calls.hold(False)
        run.abort_if_postponed()
        branch.start()
        await branch.changed.until(branch.ready)
        if branch.failure is not None:
            raise CheckpointError(
                f"the branch of {branch.meter.label} has failed. Read the stream to its "
                "end to get the error."
            )


async def _wait_for_calls(run: Run) -> None:
    # Nothing tells whether a function that has asked for the checkpoint is also waiting for it.
    try:
        async with asyncio.timeout(run.cleanup.timeout if run.is_calling() else None):
            await Signal(run).until(run.calls.are_at_rest)
    except TimeoutError:
        raise CheckpointError(
            "a function of the pipeline has asked for a checkpoint, which has to wait for that "
            "function to return. Take it in the loop that reads the stream."
        ) from None
