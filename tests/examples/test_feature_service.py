import asyncio
import contextlib
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from pipeline import Variable

SCRIPT = Path(__file__).parents[2] / "examples" / "feature_service.py"


@contextlib.contextmanager
def serving(*args):
    """The service's process and address. It must end cleanly, having logged no trouble."""
    command = [sys.executable, SCRIPT, "--port", "0", *args]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", log)):
                log += (line := process.stderr.readline())
                assert line, log
            yield process, address[0]
            process.terminate()
            log += process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert "Application shutdown complete" in log
    assert all(line.startswith("INFO") for line in log.splitlines()), log


def client_for(url):
    return httpx.AsyncClient(base_url=url, timeout=30, trust_env=False)


@pytest.fixture(scope="module")
def url():
    with serving("--timeout", "0.02") as (_, url):
        yield url


@pytest.fixture
async def client(url):
    async with client_for(url) as client:
        yield client


@pytest.fixture(scope="module")
def expected():
    example = runpy.run_path(str(SCRIPT))
    return pytest.approx(example["Model"]()(example["FEATURES"][:50]), abs=1e-4)


async def metric(client, name):
    text = (await client.get("/metrics")).text
    return float(re.search(rf"^aiodataset_{name}\S* (\S+)$", text, re.MULTILINE)[1])


async def until(condition):
    async with asyncio.timeout(20):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def test_concurrent_requests_share_batches_and_get_their_own_scores(client, expected):
    before = await metric(client, "batcher_batch_size_count")
    answers = await asyncio.gather(*[client.get(f"/score/{user}") for user in range(50)])
    assert [answer.json()["score"] for answer in answers] == expected
    assert await metric(client, "batcher_batch_size_count") - before < 50


async def test_an_unknown_user_gets_the_default_and_counts_as_a_miss(client):
    before = await metric(client, 'actor_misses_total{actor="features"}')
    assert (await client.get("/score/123456789")).json() == {"user": 123456789, "score": 0}
    assert await metric(client, 'actor_misses_total{actor="features"}') == before + 1


async def test_bad_input_is_refused(client):
    answers = [
        await client.get(f"/score/{2**70}"),
        await client.get("/clicks/10000"),
        await client.post("/clicks", json={"user": -1}),
    ]
    assert [answer.status_code for answer in answers] == [422] * 3


async def test_clicks_are_counted(client):
    async def counted():
        return (await client.get("/clicks/7")).json() == 3

    for user in (7, 8, 7, 7):
        assert (await client.post("/clicks", json={"user": user})).status_code == 202
    await until(counted)
    assert await metric(client, 'stage_elements_total{position="0"') == 4


async def test_scores_are_streamed_in_order(client, expected):
    lines = (await client.get("/scores?count=50")).text.splitlines()
    assert [json.loads(line)["score"] for line in lines] == expected


async def test_the_work_stops_when_a_client_goes_away(client):
    async def quiet():
        answered = await metric(client, "batcher_answered_total")
        await asyncio.sleep(0.3)
        return await metric(client, "batcher_answered_total") == answered

    before = await metric(client, "batcher_cancelled_total")
    async with client.stream("GET", "/scores?count=1000000000") as response:
        chunks = response.aiter_raw()
        async with contextlib.aclosing(chunks):
            assert (await anext(chunks)).startswith(b'{"user": 0,')
    await until(quiet)
    assert await metric(client, "batcher_cancelled_total") > before
    assert await metric(client, "batcher_backlog") == 0


async def test_overload_is_refused_and_sigterm_drains(tmp_path):
    async def full():
        return await metric(client, "batcher_backlog") == 2

    state = tmp_path / "clicks"
    await Variable([5] * 10_000).save(state)
    with serving("--timeout", "1.5", "--max-pending", "2", "--state", state) as (process, url):
        async with client_for(url) as client:
            waiting = asyncio.gather(client.get("/score/1"), client.get("/score/2"))
            await until(full)
            refused = await client.get("/score/3")
            process.terminate()
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
            assert [answer.json()["user"] for answer in await waiting] == [1, 2]

    with serving("--state", state) as (process, url):
        async with client_for(url) as client:
            for _ in range(10):
                await client.post("/clicks", json={"user": 1})
    assert (await Variable.load(state).gather([0, 1])).tolist() == [5, 15]
