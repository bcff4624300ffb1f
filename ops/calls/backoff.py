"""How long to wait before a failed call is made again."""

import contextlib
import logging
import math
import numbers
import random
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

from ops.runtime.methods import awaited

Delay = float | timedelta | None
Backoff = Callable[[Any, int], Delay | Awaitable[Delay]]
"""A user's `backoff(error, attempt)`. With `None` it leaves the choice to the default."""

_FIRST_SECONDS = 0.1
_MOST_SECONDS = 10.0
_SILENT_SECONDS = 60
_MOST_CAUSES = 8
_jitter = random.SystemRandom()


async def retry_delay(
    error: BaseException, attempt: int, backoff: Backoff | None, pause: Callable[[float], object]
) -> float:
    """The seconds to wait after the attempt of this number, from 1, has failed with `error`.

    By default that doubles with each attempt, with jitter, and is at least what a `Retry-After`
    header asks for, of which `pause` is then told. It raises what `backoff` raises.
    """
    if backoff is not None and (chosen := await awaited(backoff(error, attempt))) is not None:
        return _checked(chosen)
    if asked := retry_after(error):
        pause(asked)
    longest = min(_FIRST_SECONDS * 2.0 ** min(attempt - 1, 32), _MOST_SECONDS)
    return max(asked, _jitter.uniform(longest / 2, longest))


def log_long_wait(stage: object, seconds: float) -> None:
    """Say why a stage waits, if `Retry-After` asks for so long that the job would seem to hang."""
    if seconds > _SILENT_SECONDS:
        logger = logging.getLogger("pipeline")
        logger.warning("%s waits %g seconds, as a Retry-After header asks", stage, seconds)


def retry_after(error: BaseException) -> float:
    """The seconds that the response behind `error`, or behind its cause, asks us to wait; or 0."""
    for _ in range(_MOST_CAUSES):
        # The attributes are another library's, and the header is a server's: either may be odd.
        with contextlib.suppress(Exception):
            if "retry-after" in (headers := _headers(error)):
                seconds = _seconds_until(headers["retry-after"], headers.get("date", ""))
                return seconds if 0 < seconds < math.inf else 0.0
        if error.__cause__ is None:
            break
        error = error.__cause__
    return 0.0


def _headers(error: BaseException) -> dict[str, str]:
    """httpx and requests keep them on the error's `response`; aiohttp and urllib on the error."""
    headers = getattr(getattr(error, "response", None), "headers", None)
    headers = headers or getattr(error, "headers", None) or {}
    return {name.lower(): value for name, value in headers.items()}


def _seconds_until(value: str, sent: str) -> float:
    """A date is measured from the server's own, so that our clocks need not agree."""
    with contextlib.suppress(ValueError):
        return float(value)
    then, now = _timestamp(value), _timestamp(sent)
    return 0.0 if then is None else then - (time.time() if now is None else now)


def _timestamp(date: str) -> float | None:
    from calendar import timegm  # Not at the top, so that importing stays quick.
    from email.utils import parsedate_tz

    parts = parsedate_tz(date)
    return None if parts is None else timegm(parts[:6]) - (parts[9] or 0)


def _checked(delay: object) -> float:
    seconds = delay.total_seconds() if isinstance(delay, timedelta) else delay
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"backoff must return seconds, a timedelta or None, not {delay!r}")
    if not 0 <= float(seconds) < math.inf:
        raise ValueError(f"backoff must return a time that is finite and not negative: {delay!r}")
    return float(seconds)
