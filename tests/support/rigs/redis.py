"""Valkey, or the server program that POSTROAD_TEST_REDIS_SERVER names."""

import os
import subprocess
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.conda import fetch
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.rig import Rig
from tests.support.waiting import until


class Node:
    """One server process on loopback. Each of `config` is a line of its configuration file."""

    def __init__(self, *config, sentinel=False):
        program = os.environ.get("POSTROAD_TEST_REDIS_SERVER")
        self._folder = TemporaryDirectory(prefix="postroad-redis-")
        self.folder = Path(self._folder.name)
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        lines = ["bind 127.0.0.1", f"port {self.port}", f'dir "{self.folder}"']
        lines += [] if sentinel else ['save ""', "appendonly yes"]
        file = self.folder / "server.conf"
        file.write_text("\n".join([*lines, *config, ""]))
        self._command = [program or fetch("valkey-server") / "valkey-server", file]
        self._command += ["--sentinel"] * sentinel
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def start(self):
        with (self.folder / "server.log").open("ab") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log)
        until(self._answers)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def ask(self, *command, database=0):
        address = {"host": "127.0.0.1", "port": self.port, "db": database}
        options = {"protocol": 2, "decode_responses": True, "retry": Retry(NoBackoff(), 0)}
        with redis.Redis(**address, **options) as client:
            return client.execute_command(*command)

    def _answers(self):
        assert self._process.poll() is None, (self.folder / "server.log").read_text()
        try:
            return self.ask("PING")
        except redis.ConnectionError as error:
            return isinstance(error, redis.AuthenticationError)


def _choose_appendfsync():
    test = os.environ.get("PYTEST_CURRENT_TEST")
    if test is None:
        return "everysec"  # In a benchmark, "always" would slow a peer that acks singly far more.
    # Tests kill the server, and "everysec" puts off writes while a sync is under way. With "no",
    # each write still precedes its reply, and a slow disk cannot use up a short lease.
    return "always" if test.startswith("tests/chaos/") else "no"


class Server:
    def __init__(self):
        self._node = Node("databases 1024", f"appendfsync {_choose_appendfsync()}")
        # Never reused, so that a connection left over from one test cannot reach into another.
        self._databases = count(1)

    @contextmanager
    def rig(self, folder):
        with RedisRig(self._node, next(self._databases)) as rig:
            try:
                yield rig
            finally:
                rig.ask("FLUSHDB")

    def stop(self):
        self._node.__exit__()


class RedisRig(Rig, ExitStack):
    def __init__(self, node, database=0):
        super().__init__()
        self.node = node
        self.database = database
        self.url = f"{node.url}/{database}"
        self.proxy = self.enter_context(Proxy(node.port))
        self.proxied_url = f"redis://127.0.0.1:{self.proxy.port}/{database}"

    def ask(self, *command):
        return self.node.ask(*command, database=self.database)

    @contextmanager
    def refusing_writes(self):
        """Out of memory. Dead letters still get through, since they replace their messages."""
        self.ask("CONFIG", "SET", "maxmemory", 1)
        try:
            yield
        finally:
            self.ask("CONFIG", "SET", "maxmemory", 0)

    @contextmanager
    def crashed(self):
        self.node.kill()
        try:
            yield
        finally:
            self.node.start()
