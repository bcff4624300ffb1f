"""The wait between attempts: by default, by `Retry-After`, and by the user's `backoff`."""

import asyncio
import http.server
import threading
import time
import urllib.request
from datetime import timedelta
from email.utils import formatdate
from itertools import pairwise

import httpx
import pytest

from pipeline import Dataset, RateLimit
from tests.limits.helpers import now, read, refusal


async def waits(*errors, **options):
    """The time between the attempts of a call that raises these errors, and then succeeds."""
    times = []

    async def call(x):
        times.append(now())
        if len(times) <= len(errors):
            raise errors[len(times) - 1]

    await Dataset.range(1).map(call, retries=len(errors), **options).drain()
    return [round(late - early, 3) for early, late in pairwise(times)]


async def test_the_default_doubles_up_to_ten_seconds(virtual_clock):
    found = await waits(*[OSError()] * 1100)
    for number, wait in enumerate(found):
        most = min(0.1 * 2 ** min(number, 9), 10)
        assert most / 2 - 0.001 <= wait <= most + 0.001


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_backoff_gets_the_error_and_the_number_of_the_attempt(asynchronous, virtual_clock):
    def backoff(error, attempt):
        return timedelta(minutes=attempt) if type(error) is KeyError else attempt

    async def later(error, attempt):
        return backoff(error, attempt)

    errors = OSError(), KeyError(), refusal(retry_after="99")
    assert await waits(*errors, backoff=later if asynchronous else backoff) == [1, 120, 3]


async def test_backoff_leaves_the_choice_to_the_default_with_none(virtual_clock):
    assert await waits(refusal(retry_after="9"), backoff=lambda error, attempt: None) == [9]


@pytest.mark.parametrize("delay", [-1, float("nan"), "1", True])
async def test_a_bad_delay_fails_the_element_and_keeps_its_error(delay, virtual_clock):
    with pytest.raises((TypeError, ValueError), match="backoff must return") as caught:
        await waits(original := OSError(), backoff=lambda error, attempt: delay)
    assert caught.value.__context__ is original


@pytest.mark.parametrize("value", ["", "soon", "-5", "nan", "inf", "1e999", formatdate(0), "1, 2"])
async def test_a_senseless_retry_after_is_ignored(value, virtual_clock):
    [wait] = await waits(refusal(retry_after=value))
    assert 0.05 <= wait <= 0.1


@pytest.mark.parametrize(
    "date",
    [
        "Sun, 06 Nov 1994 08:49:37 GMT",
        "Sunday, 06-Nov-94 08:49:37 GMT",
        "Sun Nov  6 08:49:37 1994",
    ],
)
async def test_a_date_is_measured_from_that_of_the_response(date, virtual_clock):
    assert await waits(refusal(retry_after=date, date="Sun, 06 Nov 1994 08:49:07 GMT")) == [30]


async def test_or_else_from_our_clock_and_a_long_wait_is_logged(virtual_clock, caplog):
    [wait] = await waits(refusal(retry_after=formatdate(time.time() + 3600, usegmt=True)))
    assert 3500 < wait <= 3600
    assert "Retry-After" in caplog.text


async def test_a_sources_long_wait_is_logged_too(virtual_clock, caplog):
    class Refused:
        async def read(self):
            if now() == 0:
                raise refusal(retry_after="3600")

    assert await Dataset.from_source(Refused(), retries=1).collect() == []
    assert "waits 3600 seconds" in caplog.text


async def test_it_is_found_behind_an_error_of_the_users_own(virtual_clock):
    error = LookupError()
    error.__cause__ = refusal(retry_after="2.5")
    assert await waits(error) == [2.5]


@pytest.mark.parametrize("retries", [0, 1])
async def test_it_pauses_every_limit_of_the_stage_even_with_no_retry(retries, virtual_clock):
    limits, errors = [RateLimit(100), RateLimit(100).by(int)], [refusal(retry_after="20")]

    async def call(x):
        if errors:
            raise errors.pop()
        return now()

    async def bystander(limit):
        await asyncio.sleep(1)
        await limit.acquire()
        return now()

    calls = read(Dataset.range(2).map(call, limit=limits, retries=retries))
    first = 20 if retries else "429"
    assert await asyncio.gather(calls, *map(bystander, limits)) == [[first, 20], 20, 20]


class Refusing(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(429)
        self.send_header("Date", formatdate(1000, usegmt=True))
        dated = self.path == "/date"
        self.send_header("Retry-After", formatdate(1007, usegmt=True) if dated else "7")
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture(scope="module")
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        (thread := threading.Thread(target=server.serve_forever, args=[0.01])).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


async def with_httpx(url):
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        (await client.get(url)).raise_for_status()


async def with_aiohttp(url):
    async with pytest.importorskip("aiohttp").ClientSession(raise_for_status=True) as session:
        await session.get(url)


async def with_requests(url):
    with pytest.importorskip("requests").Session() as session:
        session.trust_env = False
        session.get(url).raise_for_status()


async def with_urllib(url):
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)
    except OSError as error:
        error.close()
        raise


@pytest.fixture(params=[with_httpx, with_aiohttp, with_requests, with_urllib])
def fetch(request):
    return request.param


@pytest.fixture(params=["/seconds", "/date"])
def real_error(request, server, fetch):
    with pytest.raises(Exception, match="429") as caught:
        asyncio.run(fetch(server + request.param))
    return caught.value


async def test_it_is_read_from_the_errors_of_real_clients(real_error, virtual_clock):
    assert await waits(real_error) == [7]
