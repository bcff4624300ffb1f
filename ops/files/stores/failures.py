"""Tells a passing failure from a refusal, retries the one, and reports both without secrets.

The errors of aiohttp, botocore and fsspec hold URLs and request headers. None of them leaves
this module, not even as a cause: each is replaced by a new error with a redacted message.
"""

import errno
import os
import random
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from http.client import responses
from typing import Any, NamedTuple, TypeVar

from ops.files.versions import CHANGED
from ops.files.waiting import Waiter
from ops.urls import redacted, shown

T = TypeVar("T")

ATTEMPTS = 7
FIRST_BACKOFF = 0.125
"""In seconds. It doubles with each failure in a row."""
LONGEST_RETRY_AFTER = 60
_SLOW_ATTEMPTS = 30
"""Attempts that took this many seconds have timed out, or were retried by the store's client.
After two such, no more are made."""

_DETAIL_LENGTH = 300
_jitter = random.SystemRandom()  # It leaves the program's own random numbers alone.

# Classes are known by name, since the libraries that define them may not be installed.
_BROKEN = {
    *("ConnectionError", "EOFError", "IncompleteRead", "error_temp"),
    *("ClientConnectionError", "ClientPayloadError", "HttpProcessingError"),  # aiohttp
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
}
_TIMED_OUT = {"TimeoutError", "ConnectTimeoutError", "ReadTimeoutError"}
_UNAUTHORIZED = {"NoCredentialsError", "PartialCredentialsError", "AuthenticationException"}
_UNREACHABLE = {
    errno.ECONNREFUSED: ConnectionRefusedError,
    errno.EHOSTUNREACH: ConnectionError,
    errno.ENETUNREACH: ConnectionError,
}


class BadStatus(Exception):
    """An HTTP response that is not a success."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        self.status, self.headers = status, headers


class Changed(Exception):
    """The file is no longer the version that was opened."""


class _Verdict(NamedTuple):
    kind: type[Exception]
    number: int | None
    """The `errno`. An `OSError` must have one, or pyarrow's reader takes it for damage."""
    message: str
    passing: bool = False
    retry_after: float = 0


class Retrier:
    """Makes the calls that reach one URL."""

    def __init__(self, url: str, options: Mapping[str, Any] | None, waiter: Waiter | None) -> None:
        self.waiter = waiter or Waiter()
        self.connected = False
        """Whether the server has answered. If it then refuses to connect, it is restarting."""
        self.failure: Exception | None = None
        """What the last call raised. `zipfile` and others would disguise it as damage."""
        self._url, self._options = url, options

    def call(self, job: Callable[..., T], *args: Any, retry: bool = True) -> T:
        """The result of `job`, which is called again after a passing failure."""
        failures, spent = 0, 0.0
        while True:
            self.failure, start = None, time.monotonic()
            try:
                return job(*args)
            except Exception as error:
                verdict = self._judge(error)
            # From here on no exception is being handled, so none becomes a context.
            self.raise_failure()  # A call within this one has given up already.
            failures, spent = failures + 1, spent + time.monotonic() - start
            exhausted = failures >= ATTEMPTS or (failures > 1 and spent > _SLOW_ATTEMPTS)
            if exhausted or not (retry and verdict.passing):
                self.failure = self._error(verdict, failures)
                raise self.failure
            backoff = FIRST_BACKOFF * 2 ** (failures - 1) * _jitter.uniform(0.5, 1)
            self.waiter.sleep(max(backoff, min(verdict.retry_after, LONGEST_RETRY_AFTER)))

    def raise_failure(self) -> None:
        if self.failure is not None:
            raise self.failure

    def _error(self, verdict: _Verdict, attempts: int) -> Exception:
        message = verdict.message + (f" (tried {attempts} times)" if attempts > 1 else "")
        if not issubclass(verdict.kind, OSError):
            try:
                return verdict.kind(f"{shown(self._url)}: {message}")
            except Exception:  # Its class takes other arguments.
                return OSError(errno.EIO, f"{verdict.kind.__name__}: {message}", shown(self._url))
        return verdict.kind(verdict.number or errno.EIO, message, shown(self._url))

    def _judge(self, error: Exception) -> _Verdict:
        causes = _causes(error)
        names = {cls.__name__ for each in causes for cls in type(each).__mro__}
        detail = self._detail(error)
        if names & {"Changed", "FileExpired"}:
            return _Verdict(OSError, errno.ESTALE, CHANGED)
        if "TooManyRedirects" in names:
            return _Verdict(OSError, errno.ELOOP, "The server redirects too many times")
        # aiohttp gives the status 400 to a response that it cannot parse, or that is cut short.
        for each in () if "HttpProcessingError" in names else causes:
            if answer := _answer(each):
                return _judge_status(*answer, error, detail)
        for each in reversed(causes):
            if isinstance(each, ssl.SSLError) and not isinstance(each, ssl.SSLEOFError):
                why = getattr(each, "verify_message", None) or getattr(each, "reason", "")
                untrusted = isinstance(each, ssl.SSLCertVerificationError)
                what = "The server's certificate is not trusted" if untrusted else "TLS failed"
                return _Verdict(ConnectionError, errno.EPROTO, f"{what}: {why}", self.connected)
            if isinstance(each, socket.gaierror):
                passing = self.connected or each.errno == socket.EAI_AGAIN
                return _Verdict(ConnectionError, errno.EHOSTUNREACH, "Unknown host", passing)
            if isinstance(each, OSError) and each.errno and each.errno in _UNREACHABLE:
                cls = _UNREACHABLE[each.errno]
                return _Verdict(cls, each.errno, os.strerror(each.errno), self.connected)
        if names & _TIMED_OUT:
            return _Verdict(TimeoutError, errno.ETIMEDOUT, "The server timed out", True)
        if names & _BROKEN:
            why = f"The connection broke: {detail or type(error).__name__}"
            return _Verdict(ConnectionError, errno.ECONNRESET, why, True)
        if names & _UNAUTHORIZED or ("error_perm" in names and detail.startswith("530")):
            return _Verdict(PermissionError, errno.EACCES, f"{detail}. Check storage_options")
        for kind, number in _USUAL.items():
            if isinstance(error, kind):
                return _Verdict(kind, number, os.strerror(number))
        if isinstance(error, OSError):
            passing = error.errno in (errno.EAGAIN, errno.EBUSY)
            return _Verdict(OSError, error.errno, detail or type(error).__name__, passing)
        if names & {"InvalidURL", "NonHttpUrlClientError"}:
            return _Verdict(OSError, errno.EINVAL, "The URL, or one that it leads to, is not valid")
        return _Verdict(type(error), None, detail or type(error).__name__)

    def _detail(self, error: Exception) -> str:
        if type(error).__module__.startswith("aiohttp"):  # It quotes requests and responses.
            return ""
        text = str(getattr(error, "strerror", None) or error)
        return redacted(text, self._url, self._options)[:_DETAIL_LENGTH]


_USUAL: dict[type[OSError], int] = {
    FileNotFoundError: errno.ENOENT,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
    PermissionError: errno.EACCES,
}


def _causes(error: BaseException) -> list[BaseException]:
    """`error` and those that it wraps. botocore keeps them among its `kwargs`."""
    causes: list[BaseException] = []
    cause: Any = error
    while isinstance(cause, BaseException) and cause not in causes:
        causes.append(cause)
        kwargs = getattr(cause, "kwargs", None)
        cause = cause.__cause__ or (kwargs.get("error") if isinstance(kwargs, dict) else None)
    return causes


def _answer(error: BaseException) -> tuple[int, Mapping[str, str]] | None:
    """The status and headers of the response that an error stands for, if it does."""
    if isinstance(response := getattr(error, "response", None), dict):  # botocore
        metadata = response.get("ResponseMetadata", {})
        status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
    else:
        found = (getattr(error, name, None) for name in ("status", "status_code", "code"))
        status, headers = next(filter(None, found), None), getattr(error, "headers", None)
    return (status, headers or {}) if isinstance(status, int) and 300 <= status < 600 else None


def _judge_status(
    status: int, headers: Mapping[str, str], error: Exception, detail: str
) -> _Verdict:
    message = f"The server answered {status} {responses.get(status, '')}".rstrip()
    if detail and not isinstance(error, BadStatus) and detail not in message:
        message += f": {detail.rstrip('.')}"
    if status in (408, 429) or (status >= 500 and status not in (501, 505)):
        wait = _seconds(headers.get("retry-after", ""))
        return _Verdict(ConnectionError, errno.EIO, message, True, wait)
    if status in (401, 403, 407) or isinstance(error, PermissionError):
        advice = "Check the credentials in storage_options or in the URL"
        return _Verdict(PermissionError, errno.EACCES, f"{message}. {advice}")
    if status in (404, 410):
        return _Verdict(FileNotFoundError, errno.ENOENT, message)
    if status in (412, 416):  # The version that was asked for is gone, or the range is.
        return _Verdict(OSError, errno.ESTALE, CHANGED)
    return _Verdict(OSError, errno.EIO, message)


def _seconds(retry_after: str) -> float:
    """The wait that a `Retry-After` header asks for, as a number of seconds or as a date."""
    try:
        moment = parsedate_tz(retry_after)
        return mktime_tz(moment) - time.time() if moment else float(retry_after)
    except (ValueError, OverflowError):
        return 0
