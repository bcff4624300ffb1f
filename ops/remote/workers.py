"""What `executor="process"` and a `RayExecutor` are to an operator."""

from typing import Any

from ops.calls.options import CallOptions, Workers
from ops.calls.steps import Step
from ops.remote.pool import Remote
from ops.runtime.scope import Scope
from ops.runtime.stage import Stage


class RemoteWorkers(Workers):
    """Its stages are imported when they are first built, as they need an extra."""

    def __init__(self, executor: Remote) -> None:
        self._executor = executor
        self.name = str(executor)

    def map_stage(
        self, scope: Scope, upstream: Stage[Any], step: Step, options: CallOptions, *, keyed: bool
    ) -> Stage[Any]:
        from ops.remote.map_stage import RemoteMapStage

        return RemoteMapStage(scope, upstream, step, options, self._executor, keyed=keyed)

    def nesting_stage(
        self, scope: Scope, upstream: Stage[Any], step: Any, schedule: Any
    ) -> Stage[Any]:
        from ops.remote.interleave import RemoteFlatMapStage, RemoteInterleaveStage

        if schedule is None:
            return RemoteFlatMapStage(scope, upstream, step, self._executor)
        return RemoteInterleaveStage(scope, upstream, step, schedule, self._executor)
