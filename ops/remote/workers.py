"""What `executor="process"`, a `ProcessExecutor` and a `RayExecutor` are to an operator."""

from dataclasses import dataclass
from typing import Any

from ops.calls import CallOptions, Step
from ops.calls.options import RemoteAttempts
from ops.remote.pool import Remote
from ops.runtime import Scope, Stage


@dataclass
class RemoteWorkers:
    """See `Workers`. The stages are imported when they are first built, as they need an extra."""

    executor: Remote

    def map_stage(self, scope: Scope, upstream: Stage, step: Step, options: CallOptions) -> Stage:
        from ops.remote.map_stage import RemoteMapStage

        return RemoteMapStage(scope, upstream, step, options)

    def attempts(self, scope: Scope, step: Step, options: CallOptions) -> RemoteAttempts:
        from ops.remote.attempts import WorkerAttempts

        return WorkerAttempts(scope, step, options)

    def nesting_stage(self, scope: Scope, upstream: Stage, step: Any, schedule: Any) -> Stage:
        from ops.remote.interleave import RemoteFlatMapStage, RemoteInterleaveStage

        if schedule is None:
            return RemoteFlatMapStage(scope, upstream, step, self.executor)
        return RemoteInterleaveStage(scope, upstream, step, schedule, self.executor)
