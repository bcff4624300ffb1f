"""The options of `map` and its relatives that decide how calls are made."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from ops.calls.steps import Executor, Step
from ops.runtime.scope import Scope
from ops.runtime.stage import Stage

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


class Workers(ABC):
    """Other processes, as operators know them. `ops.remote` provides the stages."""

    name: str

    @abstractmethod
    def map_stage(
        self, scope: Scope, upstream: Stage[Any], step: Step, options: CallOptions, *, keyed: bool
    ) -> Stage[Any]:
        """The stage that makes the calls of `step` there."""

    @abstractmethod
    def nesting_stage(
        self, scope: Scope, upstream: Stage[Any], step: Any, schedule: Any
    ) -> Stage[Any]:
        """The stage that reads inner datasets there: by a `Schedule`, or else one by one."""
