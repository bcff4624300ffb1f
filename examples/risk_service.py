"""The HTTP service that queue_worker.py asks, on loopback. Its one argument is a port."""

import sys
import zlib

from aiohttp import web


def risk_of(customer: str) -> int:
    return zlib.crc32(customer.encode()) % 100


async def one(request: web.Request) -> web.Response:
    return web.json_response(risk_of(request.query["customer"]))


async def many(request: web.Request) -> web.Response:
    return web.json_response([risk_of(customer) for customer in await request.json()])


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.get("/risk", one), web.post("/risks", many)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None)
