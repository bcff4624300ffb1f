"""A slow and unreliable paginated API on loopback, for paginated_api.py to read.

/sources lists the first page of each source, and /requests the time of each request so far.
Its faults are the same in every run.
"""

import contextlib
import json
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SOURCES = 24
PAGE_SIZE = 10
GONE = "/pages/7/2"
"""This page is never there, and so nothing leads to those after it."""
DOWN = "/pages/11/0"
"""This one fails however often it is asked for."""
MALFORMED = 3_012
"""This record has an amount that is no number."""


def page(source: int, number: int) -> dict[str, object]:
    first = 1000 * source + PAGE_SIZE * number
    ids = range(first, first + PAGE_SIZE)
    return {
        "records": [{"id": i, "amount": "n/a" if i == MALFORMED else str(i % 100)} for i in ids],
        "next": f"/pages/{source}/{number + 1}" if number < source % 5 + 1 else None,
    }


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.times: list[float] = []
        self.attempts: Counter[str] = Counter()


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        if self.path == "/requests":
            self.reply(self.server.times)
            return
        self.server.times.append(time.monotonic())
        match self.path.split("/"):
            case ["", "sources"]:
                self.reply([f"/pages/{source}/0" for source in range(SOURCES)])
            case ["", "pages", source, number] if source.isdecimal() and number.isdecimal():
                self.serve_page(int(source), int(number))
            case _:
                self.send_error(404)

    def serve_page(self, source: int, number: int) -> None:
        self.server.attempts[self.path] += 1
        luck = (7 * source + number) % 16 if self.server.attempts[self.path] == 1 else None
        time.sleep(3 if luck == 0 else 0.01 * (source % 6))
        if self.path == GONE:
            self.send_error(404)
        elif self.path == DOWN or luck in (1, 2):
            self.send_error(503)
        elif luck != 3:  # Otherwise the connection closes with no answer.
            self.reply(page(source, number))

    def reply(self, value: object) -> None:
        with contextlib.suppress(ConnectionError):  # The client has stopped waiting.
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


if __name__ == "__main__":
    with Server() as server, contextlib.suppress(KeyboardInterrupt):
        print(server.url, flush=True)
        server.serve_forever()
