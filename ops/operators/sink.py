"""`write`: gathers the batches for a sink of the user's own."""

from typing import Any

from ops.plan import Op, tuning
from ops.runtime import Deadline, Failure, Holding, Scope, Stage
from ops.runtime.checkpoint_timing import CHECKPOINT_SECONDS, checkpoint_delay


class Write(Op):
    """Gives each list that is to be written. An empty one only asks for a checkpoint."""

    batch_size: int = tuning()
    wait: float | None = tuning()

    always_saves = True
    """So its run claims the checkpoint as it opens, and not at the first save."""

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return WriteStage(scope, upstream, self)


class WriteStage(Stage):
    """Closes a batch when it is full or old, or when a source can read no more until it is written.

    Checkpoints are taken only between its pulls, when it holds nothing.
    """

    saved = ("written",)
    buffers = ("_batch",)

    def __init__(self, scope: Scope, upstream: Stage, op: Write) -> None:
        super().__init__(scope, upstream)
        self.written = 0
        self._op = op
        self._batch: list[Any] = []
        self._deadline = Deadline(self.run.loop)
        self._failure: Failure | None = None

    def holding(self, supplier: Stage) -> Holding:
        return Holding(len(self._batch), failure=self._failure is not None)

    async def _pull(self, n: int) -> list[list[Any]]:
        if self._failure is not None:
            self._batch.clear()
            raise self._failure
        try:
            if not await self._gather() and not self._batch:
                return []
        except Failure as failure:
            # What came before the failure is written, unless that would call for a checkpoint.
            # One taken here would lie past the element, and a second run would not try it again.
            if not self._batch or self.run.is_durable:
                raise
            self._failure = failure
        batch, self._batch = self._batch, []
        self.written += len(batch)
        return [batch]

    async def _gather(self) -> bool:
        """Fill the batch, and return whether the input goes on."""
        size, wait, batch = self._op.batch_size, self._op.wait, self._batch
        self._deadline.clear()
        self.run.on_hold_up = self._hold_up
        try:
            while len(batch) < size:
                if not (chunk := await self._deadline.pull(self.upstream, size - len(batch))):
                    return chunk is None
                if not batch and wait is not None:
                    self._deadline.within(wait)
                batch += chunk
        finally:
            self.run.on_hold_up = None
        return True

    def _hold_up(self, is_full: bool, needs_checkpoint: bool) -> None:
        if self._batch:
            if is_full:
                self._deadline.within(0)
        elif needs_checkpoint:
            wait = CHECKPOINT_SECONDS if self._op.wait is None else self._op.wait
            self._deadline.within(checkpoint_delay(self.run, 0 if is_full else wait))

    def on_stop(self) -> None:
        self._failure = None
