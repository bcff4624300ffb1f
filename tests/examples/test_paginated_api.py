import json
import socket
import subprocess
import sys
from pathlib import Path

import httpx

EXAMPLES = Path(__file__).parents[2] / "examples"


def read(*args):
    command = [sys.executable, "-W", "error", EXAMPLES / "paginated_api.py", *args]
    return subprocess.run(command, capture_output=True, text=True)


def check_records_and_dead_letters(done):
    assert done.stderr.splitlines() == [
        "dead letter: /pages/11/0: status 503",
        "dead letter: /pages/7/2: status 404",
        """dead letter: {"id": 3012, "amount": "n/a"}: """
        "invalid literal for int() with base 10: 'n/a'",
    ]
    assert done.returncode == 1
    pages = {source: source % 5 + 2 for source in range(24)} | {7: 2, 11: 0}
    ids = [1000 * source + i for source, count in pages.items() for i in range(10 * count)]
    records = [json.loads(line) for line in done.stdout.splitlines()]
    records.sort(key=lambda record: record["id"] // 1000)  # Each source keeps its own order.
    assert records == [{"id": i, "amount": i % 100} for i in ids if i != 3012]


def test_it_reads_every_record_once_within_the_rate_limit():
    command = [sys.executable, EXAMPLES / "flaky_server.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            done = read(url, "--rate", "35")
            times = httpx.get(f"{url}/requests", trust_env=False).json()
        finally:
            server.terminate()
    check_records_and_dead_letters(done)
    assert len(times) > 105  # There are 89 pages: the rest are retries.
    # The server sees each request a little after it was let through, some later than others.
    assert min(late - early for early, late in zip(times, times[70:], strict=False)) > 1.5


def test_it_starts_a_server_of_its_own_if_given_none():
    check_records_and_dead_letters(read())


def test_a_server_that_is_not_there_gets_a_plain_message():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        done = read(f"http://127.0.0.1:{unheard.getsockname()[1]}")
    assert done.returncode == 1
    assert done.stderr.startswith("paginated_api: cannot list the sources")
