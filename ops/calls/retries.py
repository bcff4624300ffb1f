"""Makes attempts at a call until one succeeds, or the policy allows no more."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from ops.calls.backoff import log_long_wait, retry_after, retry_delay
from ops.calls.options import Policy, matches
from ops.runtime import Failure, Meter, annotate, blame, is_stopping


async def with_retries(
    attempt: Callable[[], Awaitable[Any]],
    policy: Policy,
    meter: Meter,
    *,
    first: Failure | None = None,
    sleep: Callable[[float], Awaitable[object]] = asyncio.sleep,
) -> Any:
    """The outcome of the last `attempt()`, which keeps to the timeout and the limits by itself.

    `first` is the failure of an attempt that has been made already.
    """
    outcome, number = first or await attempt(), 1
    while type(outcome) is Failure and not is_stopping():
        try:
            delay = await _delay(outcome.error, number, policy, meter)
        except Exception as error:
            element, error.__context__ = outcome.element, withdraw(outcome, meter)
            return blame(meter, error, element)
        if delay is None or is_stopping():
            if number > 1:
                annotate(outcome.error, f"Gave up after {number} attempts")
            break
        withdraw(outcome, meter)
        with meter.span("wait", "wait to retry"):
            await sleep(delay)
        outcome, number = await attempt(), number + 1
    return outcome


def withdraw(failure: Failure, meter: Meter) -> BaseException:
    """The error of an attempt, which is not yet the failure of its element."""
    meter.errors -= 1
    return failure.release()


async def _delay(error: BaseException, number: int, policy: Policy, meter: Meter) -> float | None:
    """The seconds until the next attempt, or `None` if there is to be none."""
    pause = partial(_pause, policy, meter)
    if number <= policy.retries and await matches(error, policy.retry_on):
        return await retry_delay(error, number, policy.backoff, pause)
    if policy.limits and policy.backoff is None and (seconds := retry_after(error)):
        pause(seconds)  # It holds for the other elements too.
    return None


def _pause(policy: Policy, meter: Meter, seconds: float) -> None:
    log_long_wait(meter.label, seconds)
    if policy.limits is not None:
        policy.limits.pause(seconds)
