"""Messages over a socket between a process and its worker."""

import contextlib
import os
import pickle
import socket
import struct
from collections import deque
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from ops.remote import arrays, shared_memory
from ops.remote.shared_memory import Borrower, Lender, Release

_LENGTH_BYTES = 8
_SOCKET_BYTES = 2**22
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class _Header(NamedTuple):
    """What comes before a message's pickle, or alone if that is empty."""

    size: int
    buffers: list[tuple[int, int | None]]
    """The size and the segment of each. Those without a segment follow the pickle."""
    released: list[Release]
    freed: list[int]


class Channel:
    """Sends and receives plain values. Any `PickleBuffer` in one goes through shared memory.

    One thread runs `write`, and another calls `receive`. They do all the copying, so that an
    event loop does none, and belong to no loop. `send` never waits. The queue is bounded all the
    same, since stages limit their open requests, and each request is answered once.

    On the socket, a frame is a length and then a pickle: of a `_Header`, or of the number of a new
    segment, whose file travels with the frame.
    """

    def __init__(self, end: socket.socket) -> None:
        end.settimeout(None)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        self._end = end
        self._outbox: SimpleQueue[tuple[bytes, list[pickle.PickleBuffer]] | None] = SimpleQueue()
        self._borrower = Borrower()
        self._taken_back: deque[Release] = deque()
        """The other side's releases, on their way from the reading thread to the writing one."""

    def send(self, message: object) -> None:
        """Queue `message`, from any thread. If the other end has gone, `receive` will tell."""
        buffers: list[pickle.PickleBuffer] = []
        self._outbox.put((pickle.dumps(message, 5, buffer_callback=buffers.append), buffers))

    def shut_down(self) -> None:
        """End `write` and `receive`, at both ends. What has not been sent is dropped."""
        self._outbox.put(None)
        with contextlib.suppress(OSError):
            self._end.shutdown(socket.SHUT_RDWR)

    def write(self) -> None:
        """Write what is queued, until the channel is shut down."""
        lender = Lender()
        try:
            with contextlib.suppress(OSError):
                while self._write_next(lender):
                    pass
        finally:
            self.shut_down()  # After any other error too, so that nobody waits for ever.

    def _write_next(self, lender: Lender) -> bool:
        try:
            # Releases travel with messages. The timeout lets memory go back while there are none.
            if (queued := self._outbox.get(timeout=shared_memory.IDLE_SECONDS)) is None:
                return False
        except Empty:
            queued = b"", []
        while self._taken_back:
            lender.take_back(self._taken_back.popleft())
        data, sources = queued[0], list(map(arrays.source_of, queued[1]))
        buffers = [(each.nbytes, self._lend(lender, each)) for each in sources]
        header = _Header(len(data), buffers, self._borrower.take_releases(), lender.trim())
        if any(header):
            self._end.sendall(_frame(header) + data, _NO_SIGPIPE)
        for source, (_, segment) in zip(sources, buffers, strict=True):
            if segment is None:
                self._end.sendall(arrays.as_bytes(source), _NO_SIGPIPE)
        return True

    def _lend(self, lender: Lender, source: Any) -> int | None:
        """The segment that now holds `source`, or `None` if the system has none to give."""
        if not shared_memory.AVAILABLE:
            return None
        try:
            segment, file = lender.fill(source)
        except OSError:
            return None
        if file is not None:
            frame = _frame(segment)
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", file)
            try:
                sent = self._end.sendmsg([frame], [rights], _NO_SIGPIPE)
            except OSError:  # Linux limits how many files are on their way at once.
                lender.take_back(Release(segment, reusable=False))
                return None
            finally:
                os.close(file)
            self._end.sendall(frame[sent:], _NO_SIGPIPE)
        return segment

    def receive(self) -> Any:
        """Wait for the next message. It is `None` once the other end has gone."""
        try:
            while not (header := self._read_header()).size:
                pass
            data = self._read(bytearray(header.size))
            return pickle.loads(data, buffers=[self._read_buffer(*each) for each in header.buffers])
        except (EOFError, ConnectionError):
            return None

    def close(self) -> None:
        """Release the socket and the memory, once both threads have ended."""
        self._end.close()
        self._borrower.close()
        self._outbox = SimpleQueue()

    def _read_header(self) -> _Header:
        while True:
            files: list[int] = []
            start = b""
            if shared_memory.AVAILABLE:
                start, files, _, _ = socket.recv_fds(self._end, _LENGTH_BYTES, 1)
            size = int.from_bytes(start + self._read(bytearray(_LENGTH_BYTES - len(start))))
            if isinstance(frame := pickle.loads(self._read(bytearray(size))), _Header):
                break
            if not files:
                raise OSError("cannot receive shared memory: this process has too many open files")
            self._borrower.add(frame, files[0])
        self._taken_back += frame.released
        for segment in frame.freed:
            self._borrower.forget(segment)
        return frame

    def _read_buffer(self, size: int, segment: int | None) -> Any:
        if segment is None:
            return self._read(arrays.empty_bytes(size))
        return self._borrower.borrow(segment, size)

    def _read(self, target: Any) -> Any:
        rest = memoryview(target)
        while rest:
            if not (count := self._end.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return target


def _frame(content: object) -> bytes:
    data = pickle.dumps(content)
    return len(data).to_bytes(_LENGTH_BYTES) + data
