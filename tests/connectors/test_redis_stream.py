import asyncio
import inspect

import pytest
import redis
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from pipeline import CheckpointError
from pipeline.connectors import RedisStream
from tests.connectors.proxy import Proxy


@pytest.fixture
def url(redis_server):
    return redis_server.empty_store()


@pytest.fixture
async def client(url):
    async with Redis.from_url(url, decode_responses=True) as client:
        yield client


async def add(client, numbers):
    async with client.pipeline(transaction=False) as batch:
        for number in numbers:
            batch.xadd("events", {"n": number})
        return await batch.execute()


def events(client, consumer="me", **options):
    return RedisStream(client, "events", "group", consumer, **options)


def numbers(entries):
    return [int(fields["n"]) for _, fields in entries]


async def read(source, count):
    entries = []
    while len(entries) < count:
        entries += await source.read()
    return entries


async def pending(client):
    return (await client.xpending("events", "group"))["pending"]


async def test_entries_come_in_pages_and_stay_pending_until_they_are_acknowledged(client):
    await add(client, range(5))

    async with events(client, page_size=3) as source:
        first, second = await read(source, 1), await read(source, 1)
        assert (numbers(first), numbers(second)) == ([0, 1, 2], [3, 4])
        assert await source.read() == []
        assert await pending(client) == 5
        await source.ack(first)
        await source.ack([])
        assert await pending(client) == 2


async def test_a_restarted_consumer_first_takes_up_its_own_pending_entries(client):
    await add(client, range(10))
    async with events(client, "other", page_size=2) as other:
        await read(other, 2)
    source = events(client, page_size=2)
    async with source:
        await source.ack((await read(source, 6))[:1])

    async with source:
        assert numbers(await read(source, 7)) == [3, 4, 5, 6, 7, 8, 9]
        assert await source.read() == []


async def test_a_group_that_exists_keeps_its_position(client):
    await add(client, [0])
    await client.xgroup_create("events", "group", "$")
    await add(client, [1])

    async with events(client) as source:
        assert numbers(await read(source, 1)) == [1]


async def test_consumers_that_start_at_once_share_the_entries(client):
    await add(client, range(8))

    async def work(name):
        async with events(client, name, page_size=2) as source:
            return numbers(await read(source, 2))

    shares = await asyncio.gather(*map(work, "abcd"))

    assert sorted(shares) == [[0, 1], [2, 3], [4, 5], [6, 7]]


async def test_pending_entries_that_were_deleted_are_dropped_with_a_warning(client, caplog):
    ids = await add(client, range(5))
    async with events(client) as source:
        await read(source, 5)
    await client.xdel("events", *ids[:3])

    async with events(client, page_size=2) as source:
        assert numbers(await read(source, 2)) == [3, 4]

    assert await pending(client) == 2
    assert "2 pending entries were deleted" in caplog.text


async def test_a_stream_that_is_deleted_is_taken_up_again(client):
    await add(client, [0])
    async with events(client) as source:
        await read(source, 1)
        await asyncio.gather(source.read(), client.delete("events"))
        await client.xadd("events", {"n": 1}, id="1-1")

        assert numbers(await read(source, 1)) == [1]


@pytest.mark.parametrize("left", [2, 5], ids=["the last page", "an earlier page"])
@pytest.mark.parametrize("retries", [0, 1], ids=["we retry", "the client retries"])
async def test_a_reply_that_is_lost_loses_no_entry(redis_server, url, client, retries, left):
    await add(client, range(2 + left))
    async with Proxy(redis_server.port) as proxy:
        options = {"decode_responses": True, "retry": Retry(NoBackoff(), retries)}
        options["retry_on_error"] = [redis.ConnectionError]
        async with (
            Redis.from_url(proxy.instead_of(url), **options) as distant,
            events(distant, page_size=2) as source,
        ):
            entries = await read(source, 2)
            proxy.lose_reply_to(b"XREADGROUP")
            if not retries:
                with pytest.raises(redis.ConnectionError):
                    await source.read()
            entries += await read(source, left)

    assert proxy.lost == 1
    assert numbers(entries) == list(range(2 + left))


async def test_a_resumed_run_leaves_out_what_its_checkpoint_covers(client):
    await add(client, range(6))
    async with events(client, page_size=2) as source:
        done, held = await read(source, 2)
        state = source.state_dict()
        await source.ack([done])
        await read(source, 2)

    async with events(client) as source:
        source.load_state_dict(state)
        await source.ack(entries := await read(source, 4))
        assert source.state_dict()["unacked"] == held[0]

    assert numbers(entries) == [2, 3, 4, 5]
    assert await pending(client) == 1


async def test_the_checkpoint_of_another_stream_is_refused(client):
    for stream in ("events", "others"):
        await client.xadd(stream, {"n": 0}, id="1-1")
        async with RedisStream(client, stream, "group", "me") as source:
            await read(source, 1)
            state = source.state_dict()

    async with events(client) as source:
        with pytest.raises(CheckpointError, match="of the stream 'others'"):
            source.load_state_dict(state)


@pytest.mark.parametrize(
    "options",
    [
        {"protocol": 2},
        {"protocol": 3},
        {"legacy_responses": False},
        {"socket_timeout": 0.2},
        {"single_connection_client": True},
    ],
    ids=str,
)
async def test_any_client_any_names_and_any_bytes(url, options):
    if not options.keys() <= inspect.signature(Redis.__init__).parameters.keys():
        pytest.skip("it came with a later redis-py")
    names = [b"a stream\r\n\xff", "STREAMS >", "é *"]
    entry = (b"5-%d" % (2**64 - 1), {b"\0": b"\xff\r\n", b"": b""})
    async with Redis.from_url(url, **options) as client:
        await client.xadd(names[0], entry[1], id=entry[0])
        for _ in ("new", "pending"):
            async with RedisStream(client, *names) as source:
                assert await read(source, 1) == [entry]
        async with RedisStream(client, *names) as source:
            await source.ack(await read(source, 1))
            assert await source.read() == []
        assert (await client.xpending(*names[:2]))["pending"] == 0


async def test_a_key_of_another_type_is_the_servers_error(client):
    await client.set("events", "text")

    async with events(client) as source:
        with pytest.raises(redis.ResponseError, match="WRONGTYPE"):
            await source.read()


async def test_bad_arguments_and_a_second_run_at_once_are_refused():
    client = Redis(host="127.0.0.1")  # It never connects.
    with pytest.raises(TypeError, match=r"redis\.asyncio\.Redis, not a redis\.client\.Redis"):
        events(redis.Redis(host="127.0.0.1"))
    with pytest.raises(TypeError, match="consumer must be a str"):
        events(client, None)
    with pytest.raises(ValueError, match="page_size"):
        events(client, page_size=0)
    async with events(client) as source:
        with pytest.raises(RuntimeError, match="in use by another run"):
            await source.__aenter__()
