"""A relay on loopback that can lose a reply, as a network does."""

import asyncio
import contextlib


class Proxy:
    """After `lose_reply_to(marker)`, the next request with that in it gets no reply.

    The server has carried it out, and the client sees its connection close.
    """

    def __init__(self, server_port):
        self._server_port = server_port
        self._marker = None
        self._relays = set()
        self.lost = 0

    def lose_reply_to(self, marker):
        self._marker = marker

    def instead_of(self, url):
        return url.replace(f":{self._server_port}", f":{self._port}")

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self._port = self._listener.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        await asyncio.gather(*self._relays)

    async def _relay(self, from_client, to_client):
        self._relays.add(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._server_port)
        doomed = False

        async def requests():
            nonlocal doomed
            with contextlib.closing(to_server), contextlib.suppress(ConnectionError):
                while data := await from_client.read(65536):
                    if self._marker is not None and self._marker in data:
                        self._marker, doomed = None, True
                    to_server.write(data)

        async def replies():
            with contextlib.closing(to_client), contextlib.suppress(ConnectionError):
                while data := await from_server.read(65536):
                    if doomed:
                        self.lost += 1
                        return
                    to_client.write(data)

        await asyncio.gather(requests(), replies())
