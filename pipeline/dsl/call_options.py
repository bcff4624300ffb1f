"""The options that `map` and its relatives share: their types, and their checks."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypedDict

from ops.calls import Backoff, Policy, options
from ops.calls.limits import Limits, too_costly
from pipeline.dsl import checks
from pipeline.dsl.base import OfElement, U
from pipeline.dsl.checks import AnyExecutor, Seconds
from pipeline.dsl.rate_limit import RateLimit

ErrorMatch = type[BaseException] | tuple[type[BaseException], ...] | Callable[[Any], object]
AnyLimit = RateLimit | Sequence[RateLimit] | None
OnError = Callable[[Any, Any], object] | None


class KeywordOptions(TypedDict, Generic[U], total=False):
    """The keyword-only options of `map`."""

    executor: AnyExecutor
    key: OfElement[U, Hashable] | None
    timeout: Seconds | None
    retries: int
    retry_on: ErrorMatch
    backoff: Backoff | None
    limit: AnyLimit
    on_error: Callable[[Any, U], object] | None
    name: str | None


class MapOptions(KeywordOptions[U], total=False):
    """All the options of `map`."""

    num_parallel_calls: int | None
    deterministic: bool | None


class BatchOptions(MapOptions[U], total=False):
    """The options of `map_batch`, but for `collate`, which decides the function's type."""

    wait: Seconds | None
    split_on: ErrorMatch


def checked_policy(
    timeout: Seconds | None,
    retries: int,
    retry_on: ErrorMatch,
    backoff: Backoff | None,
    limit: AnyLimit,
    batching: options.Batching | None = None,
) -> Policy | None:
    """The policy, or `None` if each element simply gets one call."""
    seconds = None if timeout is None else checks.seconds("timeout", timeout, positive=True)
    retries = checks.integer("retries", retries, least=0)
    if not (backoff is None or callable(backoff)):
        raise TypeError(
            f"backoff must be a function, as in lambda error, attempt: 2**attempt, not {backoff!r}"
        )
    match, limits = error_match("retry_on", retry_on), _limits(limit)
    policy = Policy(seconds, retries, match, backoff, limits, batching)
    return policy if retries or seconds or limits or batching else None


def error_match(name: str, value: ErrorMatch) -> options.ErrorMatch:
    """Exception types, or a predicate."""
    if isinstance(value, type) or not callable(value):
        return checks.error_types(name, value)
    return value


def _limits(value: object) -> Limits | None:
    if value is None:
        return None
    priced = []
    for each in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(each, RateLimit):
            raise TypeError(
                f"limit must be a RateLimit or a list of them, as in RateLimit(100, per=60), "
                f"not {each!r}"
            )
        if each._priced.cost is None and not each._priced.limit.can_hold(1):
            raise too_costly(each._priced.limit, 1)
        priced.append(each._priced)
    return Limits(priced) if priced else None
