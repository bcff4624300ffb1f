import asyncio
import random
import signal
import time

import psycopg
import pytest
import redis

from examples.queue_worker import make_demo
from examples.risk_service import risk_of
from tests.examples.restarts import supervised, wait_until
from tests.processes import posix
from tests.servers import RiskService

pytestmark = posix

NONSENSE = [{"quantity": "many"}, {"product": "moon"}, {"customer": "\0"}]


class Shop:
    """Places orders, and knows what must become of them."""

    def __init__(self, client):
        self.client, self.rows, self.dead = client, [], set()
        self._random = random.Random(0)

    def order(self, count):
        draw = self._random.randrange
        orders = [(f"O'Neill & {draw(100)}", draw(1000), draw(1, 9)) for _ in range(count)]
        batch = self.client.pipeline()
        for customer, product, quantity in orders:
            fields = {"customer": customer, "product": f"product {product}", "quantity": quantity}
            batch.xadd("orders", fields)
        for id, (customer, product, quantity) in zip(batch.execute(), orders, strict=True):
            self.rows.append((id, customer, (100 + product) * quantity, risk_of(customer)))

    def order_nonsense(self):
        fields = {"customer": "c", "product": "product 1", "quantity": 1}
        self.dead.add(self.client.xadd("orders", fields | self._random.choice(NONSENSE)))

    def progress(self):
        """The last id that the group was given, and how many are pending."""
        groups = self.client.xinfo_groups("orders")
        return (groups[0]["last-delivered-id"], groups[0]["pending"]) if groups else ("0-0", 0)

    def keep_busy(self):
        """Returns once the worker has taken a new order, and at times once it has done some."""
        before, pending = self.progress()
        self.order(count := max(10, 50 - pending))
        wait_until(lambda: self.progress()[0] != before)
        if self._random.random() < 0.5:
            wait_until(lambda: self.progress()[1] < pending + count)

    def is_idle(self):
        return self.progress() == (self.client.xrevrange("orders", count=1)[0][0], 0)


@pytest.mark.parametrize("options", [[], ["--exactly-once"]], ids=["by key", "exactly once"])
def test_no_order_is_lost_to_kills_or_restarts(redis_server, postgres_server, options):
    url, dsn, moments = redis_server.empty_store(), postgres_server.empty_store(), random.Random(1)
    asyncio.run(make_demo(url, dsn, 0))
    interrupted = 0

    with (
        redis.Redis.from_url(url, decode_responses=True) as client,
        RiskService() as service,
        supervised("queue_worker", url, dsn, service.url, "--batch-size=10", *options) as worker,
    ):
        shop = Shop(client)
        for _ in range(30):
            shop.order_nonsense()
            worker.start()
            shop.keep_busy()
            time.sleep(moments.uniform(0, 0.03))
            assert worker.kill() == (-signal.SIGKILL, "")
            interrupted += shop.progress()[1] > 0

        worker.start()  # This one lives through the restarts.
        wait_until(shop.is_idle)
        for server in (redis_server, postgres_server, service):
            shop.keep_busy()
            server.restart()
            client.connection_pool.disconnect()
        shop.keep_busy()
        wait_until(shop.is_idle)
        worker.send(signal.SIGTERM)
        status, output = worker.wait()
        dead = {fields["id"] for _, fields in client.xrange("orders:dead")}

    assert (status, output[:5]) == (0, "wrote")
    assert interrupted >= 10
    assert dead == shop.dead
    with psycopg.connect(dsn) as connection:
        assert sorted(connection.execute("TABLE orders")) == sorted(shop.rows)
