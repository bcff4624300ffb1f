"""Servers on loopback that misbehave as real ones do."""

import contextlib
import gzip
import http.client
import http.server
import socket
import struct
import threading
import zlib
from urllib.parse import unquote, urlsplit


class Server(http.server.ThreadingHTTPServer):
    """Serves `files`. Each request first takes the next of `faults`, which is one of these:

    `None`, for no fault; a status; `(status, headers)`; `"reset"`; `"stall"`; `"cut"`, for half
    of the body; or a function, which is given the request and may return one of those.
    """

    request_queue_size = 256

    def __init__(self, handler=None):
        super().__init__(("127.0.0.1", 0), handler or _Files)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.faults, self.requests, self.sent = {}, iter(()), [], 0
        self.ranges = self.content_range = self.length = self.head = True
        self.partial_status = 206
        self.validator = "etag"
        self.encoding = None
        """`"stored"`, if ranges are of the gzip, or `"each"`, if each body is compressed."""
        self.closing = threading.Event()

    def like(self, **manner):
        vars(self).update(manner)

    def handle_error(self, request, client_address):
        """A client may hang up at any time."""

    @contextlib.contextmanager
    def running(self):
        thread = threading.Thread(target=self.serve_forever, args=(0.002,))
        thread.start()
        try:
            yield self
        finally:
            self.closing.set()
            self.shutdown()
            thread.join()
            self.server_close()


class _Faulty(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, self.headers))
        fault = next(self.server.faults, None)
        fault = fault(self) if callable(fault) else fault
        if fault == "stall":
            self.server.closing.wait()
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        elif isinstance(fault, int | tuple):
            self.answer(*(fault if isinstance(fault, tuple) else (fault, {})), b"")
        else:
            self.answer(*self.response(), cut=fault == "cut")

    do_HEAD = do_POST = do_PUT = do_GET

    def answer(self, status, headers, body, cut=False):
        self.send_response(status)
        length = {"Content-Length": len(body)} if self.server.length else {}
        for name, value in (length | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            body = body[: len(body) // 2] if cut else body
            self.server.sent += len(body)
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class _Files(_Faulty):
    def response(self):
        server, name = self.server, unquote(urlsplit(self.path).path[1:])
        if self.command == "POST":
            server.files[name] = self.content
            return 201, {}, b""
        if self.command == "HEAD" and not server.head:
            return 403, {}, b""
        if name not in server.files:
            return self.index(name)
        body = server.files[name]
        version = zlib.crc32(body)
        status, headers = (
            200,
            {
                "etag": {"ETag": f'"{version}"'},
                "weak": {"ETag": 'W/"the same for all"'},
                "time": {"Last-Modified": self.date_time_string(version)},
                None: {},
            }[server.validator],
        )
        if server.encoding == "stored":
            body = gzip.compress(body, 1, mtime=0)
        if server.ranges and (asked := self.headers.get("Range")):
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            if first >= (size := len(body)):
                return 416, {}, b""
            status, body = server.partial_status, body[first : last + 1]
            if server.content_range:
                headers["Content-Range"] = f"bytes {first}-{first + len(body) - 1}/{size}"
        if server.encoding == "each":
            body = gzip.compress(body, 1, mtime=len(server.requests))
        return status, headers | ({"Content-Encoding": "gzip"} if server.encoding else {}), body

    def index(self, folder):
        below = [name.removeprefix(folder) for name in self.server.files if name.startswith(folder)]
        if not below or folder[-1:] not in ("", "/"):
            return 404, {}, b""
        links = {"".join(name.partition("/")[:2]) for name in below} | {"../"}
        page = "".join(f'<a href="{link}">{link}</a>' for link in links)
        return 200, {"Content-Type": "text/html"}, page.encode()


def proxy(endpoint):
    """A server that passes requests on, unless a fault is due."""

    class Proxy(_Faulty):
        def handle(self):
            self.protocol_version = "HTTP/1.1"  # For `Expect: 100-continue`.
            self.handle_one_request()

        def end_headers(self):
            if hasattr(self, "content"):
                self.send_header("Connection", "close")
            super().end_headers()

        def response(self):
            with contextlib.closing(http.client.HTTPConnection(urlsplit(endpoint).netloc)) as to:
                to.request(self.command, self.path, self.content, dict(self.headers))
                reply = to.getresponse()
                passed = {k: v for k, v in reply.getheaders() if k != "Transfer-Encoding"}
                return reply.status, passed, reply.read()

    return Server(Proxy)
