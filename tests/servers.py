"""Real servers on loopback, for tests and benchmarks. Each lasts as long as its `with` block."""

import glob
import importlib.util
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def find(program):
    """Look on the PATH, and then where Debian puts servers."""
    folders = [*os.get_exec_path(), "/usr/sbin", *glob.glob("/usr/lib/postgresql/*/bin")]
    return shutil.which(program, path=os.pathsep.join(folders))


def free_port():
    """A port below those that the system hands out, so that it stays free during a restart."""
    while True:
        port = random.SystemRandom().randrange(15_000, 32_000)
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return port


class Server:
    program = ""
    ready = ""  # What it logs once it serves.
    crash = "SIGKILL"
    user = None

    @classmethod
    def is_installed(cls):
        return find(cls.program) is not None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="aiodataset-server-"))
        self.port = free_port()
        self._process = None
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def prepare(self):
        """Make what the first start needs in `folder`."""

    def command(self):
        raise NotImplementedError

    def empty_store(self):
        """The address at which a client finds nothing that an earlier test stored."""
        raise NotImplementedError

    def start(self):
        log = self.folder / "log"
        with log.open("w") as file:
            self._process = subprocess.Popen(
                self.command(),
                cwd=self.folder,
                user=self.user,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
            )
        deadline = time.monotonic() + 60
        while self.ready not in log.read_text():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{type(self).__name__} did not start:\n{log.read_text()}")
            time.sleep(0.01)

    def kill(self):
        """End it as a crash would."""
        if self._process is not None:
            with self._process:
                self._process.send_signal(signal.Signals[self.crash])
            self._process = None

    def restart(self):
        self.kill()
        self.start()


class Redis(Server):
    program = "redis-server"
    ready = "Ready to accept connections"

    def command(self):
        # Each change reaches the system before it is answered, and so outlives the process.
        keep = ["--save", "", "--appendonly", "yes", "--appendfsync", "no"]
        keep += ["--auto-aof-rewrite-percentage", "0"]
        return [find(self.program), "--bind", "127.0.0.1", "--port", str(self.port), *keep]

    def empty_store(self):
        import redis

        url = f"redis://127.0.0.1:{self.port}"
        with redis.Redis.from_url(url) as client:
            client.flushall()
        return url


class PostgreSQL(Server):
    program = "initdb"
    ready = "ready to accept connections"
    crash = "SIGQUIT"  # Also ends its children. It recovers from its log.

    def prepare(self):
        self._programs = Path(find(self.program)).resolve().parent
        if os.geteuid() == 0:  # It refuses to run as root.
            self.user = "nobody"
            shutil.chown(self.folder, self.user)
        options = ["--auth=trust", "--no-sync", "--username=test", "--no-locale", "-E", "UTF8"]
        subprocess.run(
            [self._programs / "initdb", *options, "data"],
            cwd=self.folder,
            user=self.user,
            stdout=subprocess.DEVNULL,
            check=True,
        )

    def command(self):
        where = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return [self._programs / "postgres", "-D", "data", *where, "-c", "fsync=off"]

    def empty_store(self):
        import psycopg

        # Not a new database, which is hundreds of files to make and to delete.
        dsn = f"postgresql://test@127.0.0.1:{self.port}/postgres"
        ours = "SELECT oid::regnamespace FROM pg_namespace WHERE nspname !~ '^(pg|information)_'"
        with psycopg.connect(dsn) as connection:
            for (schema,) in connection.execute(ours).fetchall():
                connection.execute(f"DROP SCHEMA {schema} CASCADE")
            connection.execute("CREATE SCHEMA public; GRANT USAGE ON SCHEMA public TO public")
        return dsn


class NATS(Server):
    program = "nats-server"
    ready = "Server is ready"

    def command(self):
        return [find(self.program), "-a", "127.0.0.1", "-p", str(self.port), "-js", "-sd", "data"]

    def empty_store(self):
        self.kill()
        shutil.rmtree(self.folder / "data")
        self.start()
        return f"nats://127.0.0.1:{self.port}"


class Kafka(Server):
    """librdkafka's mock cluster, which speaks Kafka's protocol, and keeps nothing on disk."""

    ready = "serving"
    _SCRIPT = """
import sys, confluent_kafka
producer = confluent_kafka.Producer({"test.mock.num.brokers": 1})
(broker,) = producer.list_topics(timeout=30).brokers.values()
print(f"<{broker.host}:{broker.port}> serving", flush=True)
sys.stdin.read()
"""

    @classmethod
    def is_installed(cls):
        return importlib.util.find_spec("confluent_kafka") is not None

    def command(self):
        return [sys.executable, "-c", self._SCRIPT]

    def empty_store(self):
        self.restart()
        return re.search(r"<(.+)> serving", (self.folder / "log").read_text())[1]


class RiskService(Server):
    """The HTTP service of the example queue worker."""

    ready = "Running on"

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def command(self):
        script = Path(__file__).parents[1] / "examples" / "risk_service.py"
        return [sys.executable, "-u", script, str(self.port)]
