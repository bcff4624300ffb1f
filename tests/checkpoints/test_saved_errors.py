import asyncio
import collections
import dataclasses
import http
import http.server
import json
import pickle
import subprocess
import threading
import types
import urllib.request

import httpx
import pytest

from pipeline import Dataset

SECRET = "hunter2-" + "of-the-tests"


async def through_a_checkpoint(error, times=2, **options):
    """The error as a resumed run gets it, and the last checkpoint that held it."""

    async def fail(x):
        if x:
            failed.set()
            raise error

    failed = asyncio.Event()
    dataset = Dataset.range(2).map(fail, 2)
    async with dataset.open(**options) as stream:
        await anext(stream)
        await failed.wait()
        saved = await stream.snapshot()
    for _ in range(times - 1):
        async with dataset.open(restore=saved, **options) as stream:
            saved = await stream.snapshot()
    async with dataset.open(restore=saved, **options) as stream:
        with pytest.raises(BaseException) as caught:  # noqa: PT011
            await anext(stream)
    assert caught.value is not error
    assert b"ops." not in saved
    return caught.value, saved


class Refusing(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(429)
        self.send_header("Retry-After", "7")
        self.send_header("Set-Cookie", f"session={SECRET}")
        self.send_header("Content-Length", "4")
        self.end_headers()
        self.wfile.write(b"slow")

    def log_message(self, *_):
        pass


@pytest.fixture
def url():
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        (thread := threading.Thread(target=server.serve_forever, args=[0.01])).start()
        yield f"http://127.0.0.1:{server.server_port}/rows"
        server.shutdown()
        thread.join()


HEADERS = {"Authorization": f"Bearer {SECRET}", "X-Api-Key": SECRET}


async def test_an_error_of_httpx(url):
    async with httpx.AsyncClient(headers=HEADERS, trust_env=False) as client:
        with pytest.raises(httpx.HTTPStatusError) as caught:
            (await client.get(url)).raise_for_status()

    error, saved = await through_a_checkpoint(caught.value)

    assert (type(error), str(error)) == (httpx.HTTPStatusError, str(caught.value))
    assert (error.response.status_code, error.response.content) == (429, b"slow")
    assert error.response.headers["Retry-After"] == "7"
    assert (error.request.method, str(error.request.url)) == ("GET", url)
    assert repr(error.response) == repr(caught.value.response)
    assert SECRET.encode() not in saved


async def test_an_error_of_aiohttp(url):
    aiohttp = pytest.importorskip("aiohttp")
    async with aiohttp.ClientSession(headers=HEADERS, raise_for_status=True) as session:
        with pytest.raises(aiohttp.ClientResponseError) as caught:
            await session.get(url)

    error, saved = await through_a_checkpoint(caught.value)

    assert (type(error), str(error)) == (aiohttp.ClientResponseError, str(caught.value))
    assert (error.status, error.headers.get("retry-after")) == (429, "7")
    assert (error.request_info.method, str(error.request_info.url)) == ("GET", url)
    assert "status=429" in repr(error)
    assert SECRET.encode() not in saved


async def test_an_error_of_requests(url):
    requests = pytest.importorskip("requests")
    with requests.Session() as session:
        session.trust_env = False
        response = session.get(url, headers=HEADERS)
    with pytest.raises(requests.HTTPError) as caught:
        response.raise_for_status()

    error, saved = await through_a_checkpoint(caught.value)

    assert (type(error), str(error)) == (requests.HTTPError, str(caught.value))
    assert (error.response.status_code, error.response.content) == (429, b"slow")
    assert (error.request.url, error.response.headers["retry-after"]) == (url, "7")
    assert SECRET.encode() not in saved


async def test_an_error_of_urllib(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as caught:
        opener.open(url)

    with caught.value:
        error, saved = await through_a_checkpoint(caught.value)

    assert (type(error), str(error)) == (urllib.error.HTTPError, str(caught.value))
    assert (error.code, error.headers["retry-after"]) == (429, "7")
    assert SECRET.encode() not in saved


async def test_an_error_of_botocore_whose_class_is_made_at_run_time():
    base = pytest.importorskip("botocore.exceptions").ClientError
    original = type("NoSuchKey", (base,), {})({"Error": {"Code": "NoSuchKey"}}, "GetObject")

    error, _ = await through_a_checkpoint(original)

    assert (type(error), str(error)) == (base, str(original))
    assert error.response["Error"]["Code"] == "NoSuchKey"


@pytest.mark.parametrize(
    "original",
    [
        subprocess.CalledProcessError(2, ["ls", threading.Lock()], output=b"out"),
        json.JSONDecodeError("Expecting value", "[1,", 3),
        KeyError(threading.Lock()),
        ExceptionGroup("several", [ValueError(object()), OSError(2, "gone", "a.txt")]),
    ],
    ids=lambda error: type(error).__name__,
)
@pytest.mark.parametrize("allow_pickle", [False, True])
async def test_errors_of_the_standard_library(original, allow_pickle):
    error, _ = await through_a_checkpoint(original, allow_pickle=allow_pickle)

    assert (type(error), str(error)) == (type(original), str(original))
    assert vars(error).keys() == vars(original).keys()


class Detailed(Exception):
    def __init__(self, detail):
        self.detail = detail


class Talkative(Detailed):
    def __str__(self):
        return self.detail.describe()


class Detail:
    kind = "constant"

    def __init__(self, **attributes):
        vars(self).update(attributes)

    @property
    def body(self):
        raise SystemExit("a property was read")

    def describe(self):
        return "from a method"

    def __repr__(self):
        return f"Detail{tuple(vars(self).values())}"


async def test_a_stand_in_has_the_plain_data_of_the_original():
    pair = collections.namedtuple("Pair", "x y")(1, [2, Detail(z=3)])
    mapping = types.MappingProxyType({"a": 1})
    original = Detailed(Detail(pair=pair, mapping=mapping, status=http.HTTPStatus.GONE))
    original.mark, original.token, original.itself = {"seen": 1}, "IDENTIFIER", original

    error, _ = await through_a_checkpoint(original)

    for detail in (error.detail, pickle.loads(data := pickle.dumps(error.detail))):
        assert (detail.kind, detail.status, detail.mapping) == ("constant", 410, {"a": 1})
        assert (detail.pair.x, detail.pair.y[1].z) == (1, 3)
        assert repr(detail) == repr(original.detail)
    assert b"ops." not in data
    assert (error.mark, error.token) == ({"seen": 1}, "IDENTIFIER")


async def test_a_str_that_needs_a_method_is_kept():
    error, _ = await through_a_checkpoint(Talkative(Detail()))

    assert isinstance(error, Talkative)
    assert (type(error).__name__, str(error)) == ("Talkative", "from a method")


@pytest.mark.parametrize(
    "detail",
    [
        Detail(password=SECRET),
        Detail(before=Detail(shown=SECRET), after=Detail(client_secret=SECRET)),
        Detail(head=f"GET / HTTP/1.1\r\nCookie: theme=dark; id={SECRET}\r\n"),
        Detail(raw=[(b"Cookie", SECRET.encode())]),
        Detail(url=f"https://me:{SECRET}@host/x?page=1&access_token={SECRET}"),
        Detail(body=json.dumps({"apiKey": SECRET}).encode()),
        Detail(a=Detail(b=Detail(c=Detail(d=Detail(e={"Authorization": f"Basic {SECRET}"}))))),
    ],
    ids=range(7),
)
async def test_credentials_are_left_out(detail):
    _, saved = await through_a_checkpoint(Detailed(detail), times=1)

    assert SECRET.encode() not in saved


async def test_a_stand_in_is_bounded():
    wide = Detail(status=500, content=bytes(10**7), rows=[list(range(500)) for _ in range(500)])
    wide.itself = wide
    wide.__class__ = type("Wide", (Detail,), {"__repr__": lambda _: "x" * 10**6})

    error, saved = await through_a_checkpoint(Detailed(wide))

    assert error.detail.status == 500
    assert len(saved) < 300_000


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


async def test_causes_and_contexts_come_back():
    original = ValueError("outer")
    original.__cause__, original.__context__ = Frozen(1), Detailed(Detail(n=2))
    original.__context__.__context__ = original

    error, _ = await through_a_checkpoint(original)

    assert (error.__cause__, error.__context__.detail.n) == (Frozen(1), 2)
    assert error.__suppress_context__
    assert not error.__context__.__suppress_context__


async def test_a_very_long_chain_is_cut():
    original = None
    for number in range(500):
        original, earlier = ValueError(number), original
        original.__cause__ = earlier

    error, _ = await through_a_checkpoint(original)

    assert error.__cause__.__cause__.args == (497,)


async def test_a_cause_whose_module_is_not_loaded_becomes_its_base(monkeypatch):
    original = ValueError()
    original.__cause__ = subprocess.SubprocessError("why")
    holder = types.SimpleNamespace(state_dict=lambda: original, load_state_dict=(got := []).append)
    async with Dataset.range(1).open(state={"last": holder}) as stream:
        saved = await stream.snapshot()
    monkeypatch.delattr(subprocess, "SubprocessError")

    async with Dataset.range(1).open(restore=saved, state={"last": holder}):
        assert repr(got[0].__cause__) == "Exception('why')"


@pytest.mark.parametrize("allow_pickle", [False, True])
@pytest.mark.parametrize("base", [ValueError, KeyError, OSError, Talkative])
async def test_a_local_class_becomes_its_nearest_base(base, allow_pickle):
    class Local(base):
        retry = True

        def __str__(self):
            return "in its own words"

    error, _ = await through_a_checkpoint(Local(5), allow_pickle=allow_pickle)

    assert isinstance(error, base)
    assert (type(error).__name__, str(error)) == (base.__name__, "in its own words")
    assert error.retry
