"""The options of `map` and its relatives that decide how calls are made."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ops.calls.functions import Function
from ops.calls.steps import Executor, Step
from ops.runtime import Scope, Stage

RetryOn = tuple[type[BaseException], ...] | Callable[[Any], object]


class Policy(NamedTuple):
    """How long an attempt may take, and which failed attempts are made again."""

    timeout: float | None
    retries: int
    retry_on: RetryOn

    def should_retry(self, error: BaseException) -> object:
        """The verdict on `error`, or a coroutine that gives it."""
        matches = self.retry_on
        return isinstance(error, matches) if isinstance(matches, tuple) else matches(error)


class CallOptions(NamedTuple):
    """None of these changes the results, apart from their order if they are not `ordered`."""

    executor: Executor
    workers: Workers | None
    """Where the calls are made, if not in this process. `executor` then holds on each worker."""
    parallelism: int | None
    ordered: bool
    policy: Policy | None
    key: Function | None
    """Calls with equal keys run one after another. A stage's inputs are then `Keyed`."""


class Workers(Protocol):
    """Other processes, as operators know them. `ops.remote` provides the stages."""

    executor: Any
    """What the user has passed as `executor=`."""

    def map_stage(self, scope: Scope, upstream: Stage, step: Step, options: CallOptions) -> Stage:
        """The stage that makes the calls of `step` there."""

    def nesting_stage(self, scope: Scope, upstream: Stage, step: Any, schedule: Any) -> Stage:
        """The stage that reads inner datasets there: by a `Schedule`, or else one by one."""
