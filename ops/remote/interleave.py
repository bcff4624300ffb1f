"""The interleaves and `flat_map`, with each inner dataset on a worker."""

from typing import Any

from ops.errors import CheckpointError
from ops.operators.fan_in import FanInStage, Schedule
from ops.operators.inner_datasets import InnerStage, OpenStep
from ops.remote.inner_service import InnerService
from ops.remote.inner_stage import RemoteInnerStage
from ops.remote.lease import Lease
from ops.remote.pool import Remote
from ops.runtime import MAX_CHUNK, Scope, Snapshot, Stage, State

_MIN_CAPACITY = 1024
"""A buffer must hold enough to be worth a round trip."""


class RemoteInterleaveStage(FanInStage):
    """The ordinary scheduler, over remote inputs."""

    def __init__(
        self, scope: Scope, upstream: Stage, step: OpenStep, schedule: Schedule, executor: Remote
    ) -> None:
        super().__init__(scope, upstream, step, schedule._replace(min_capacity=_MIN_CAPACITY))
        lease = Lease.of(scope, executor, max(1, schedule.readers), share=True)
        self._job = lease.job(self, step, InnerService, step)

    def _inner(self, scope: Scope, element: Any) -> InnerStage:
        return RemoteInnerStage(scope, self._step, element, self._job)

    def save(self, snapshot: Snapshot) -> State:
        state = super().save(snapshot)
        snapshot.complete()
        for _, saved in filter(None, state["slots"] + state["line"]):
            if saved is not None:
                _as_if_local(saved)
        return state


class RemoteFlatMapStage(RemoteInterleaveStage):
    """A cycle of one."""

    def __init__(self, scope: Scope, upstream: Stage, step: OpenStep, executor: Remote) -> None:
        super().__init__(scope, upstream, step, Schedule(1, MAX_CHUNK, readers=0), executor)

    def _vacate(self, slot: Any) -> None:
        # The count seeds each inner dataset, and `FlatMapStage` leaves out those that fail to open.
        self._count -= slot.failure is not None
        super()._vacate(slot)

    async def _restore(self, state: State) -> None:
        if "slots" not in state:
            raise CheckpointError(
                f"the checkpoint of {self.meter.label} was taken with a local executor, and a "
                "flat_map can resume it only with one"
            )
        await super()._restore(state)


def _as_if_local(buffer: State) -> None:
    """Move what had arrived into the state of its input's buffer, to suit any executor."""
    if (inner := buffer["inputs"][0]) is None:
        return
    arrived = inner["arrived"]
    values = [entry[1] for entry in arrived if entry[0] == "value"]
    if any(entry[0] == "error" for entry in (buffer["rest"] + arrived)[:-1]):
        return  # A buffer holds nothing after a failure. Only an unpicklable element causes this.
    buffer["ready"] += values
    buffer["rest"] += arrived[len(values) :]
    buffer["inputs"] = [inner["after"]]
