"""The options of `map` and its relatives that decide how calls are made."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ops.calls.backoff import Backoff
from ops.calls.functions import Function
from ops.calls.limits import Limits
from ops.calls.steps import Executor, Step
from ops.runtime import Owner, Scope, Stage

ErrorMatch = tuple[type[BaseException], ...] | Callable[[Any], object]


async def matches(error: BaseException, match: ErrorMatch) -> bool:
    """Whether `error` is of one of the types, or else the verdict of a user's predicate."""
    verdict = isinstance(error, match) if isinstance(match, tuple) else match(error)
    return bool(await verdict if asyncio.iscoroutine(verdict) else verdict)


class Batching(NamedTuple):
    """What `map_batch` adds to a policy."""

    collate: Function
    split_on: ErrorMatch


class Policy(NamedTuple):
    """When an attempt may begin, how long it may take, and which failed ones are made again."""

    timeout: float | None
    retries: int = 0
    retry_on: ErrorMatch = (Exception,)
    backoff: Backoff | None = None
    limits: Limits | None = None
    batching: Batching | None = None


def is_costly(policy: Policy | None) -> bool:
    """Whether attempts are taken to cost money or quota.

    A checkpoint waits for such an attempt, rather than have it made again, and few elements are
    taken ahead of the calls, so that a graceful stop has little left to pay for.
    """
    return policy is not None and (policy.limits is not None or policy.batching is not None)


class CallOptions(NamedTuple):
    """Only `on_error` changes the results, apart from their order if they are not `ordered`."""

    executor: Executor
    workers: Workers | None
    """Where the calls are made, if not in this process. `executor` then holds on each worker."""
    parallelism: int | None
    ordered: bool
    policy: Policy | None
    key: Function | None
    """Calls with equal keys run one after another. A stage's inputs are then `Keyed`."""
    on_error: Function | None = None


class RemoteAttempts(Owner):
    """Makes single attempts in other processes, for a stage that keeps its policy in this one."""

    width: int
    """How many may run at once."""

    @abstractmethod
    async def ready(self) -> None:
        """Wait until the workers have started, so that an attempt would begin at once."""

    @abstractmethod
    def start(self, element: Any) -> tuple[asyncio.Future[Any], asyncio.Future[None]]:
        """Begin an attempt. Return its outcome, and its end, which is later if it times out."""


class Workers(Protocol):
    """Other processes, as operators know them. `ops.remote` provides the stages."""

    executor: Any
    """What the user has passed as `executor=`."""

    def map_stage(self, scope: Scope, upstream: Stage, step: Step, options: CallOptions) -> Stage:
        """The stage that makes the calls of `step` there."""

    def attempts(self, scope: Scope, step: Step, options: CallOptions) -> RemoteAttempts:
        """What makes single attempts at `step` there."""

    def nesting_stage(self, scope: Scope, upstream: Stage, step: Any, schedule: Any) -> Stage:
        """The stage that reads inner datasets there: by a `Schedule`, or else one by one."""
