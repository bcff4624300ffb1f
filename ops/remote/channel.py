"""Messages over a socket between a process and its worker."""

import asyncio
import pickle
import socket
from typing import Any, Self

_LENGTH_BYTES = 8
_READ_BUFFER_BYTES = 2**24


class Channel:
    """Sends and receives plain values, each as its length and then its pickle.

    `send` never waits for the socket to drain. The buffers are bounded all the same, since
    stages limit their open requests, and each request is answered once.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        """A channel that owns one end of a socket pair."""
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)
        return cls(*await asyncio.open_connection(sock=end, limit=_READ_BUFFER_BYTES))

    def send(self, message: object) -> None:
        """Queue `message`, unless the other end has gone, which `receive` will tell."""
        if not self._writer.is_closing():
            data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def receive(self) -> Any:
        """The next message, or `None` once the other end has gone."""
        try:
            size = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            return pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, OSError):
            return None

    def close(self) -> None:
        """Close this end, and drop what has not been sent."""
        self._writer.transport.abort()
