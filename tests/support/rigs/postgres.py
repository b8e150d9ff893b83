"""A private PostgreSQL server, with a database for each test."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from urllib.parse import quote

import psutil
import psycopg

from tests.support import conda
from tests.support.ports import free_port
from tests.support.processes import is_alive
from tests.support.programs import installed
from tests.support.proxy import Proxy
from tests.support.rig import Rig
from tests.support.waiting import until

USER, PASSWORD = "tester", "s3cret/@#word"

_REFUSE = """
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE disk_full; END $$;
CREATE TRIGGER no BEFORE INSERT OR UPDATE OF attempt ON postroad.messages EXECUTE FUNCTION refuse();
CREATE TRIGGER no BEFORE INSERT ON postroad.dead EXECUTE FUNCTION refuse();
CREATE TRIGGER no BEFORE INSERT ON postroad.log EXECUTE FUNCTION refuse();
""".replace("EXECUTE", "FOR EACH ROW EXECUTE")


def url_of(port, database, user=USER, password=PASSWORD):
    return f"postgresql://{user}:{quote(password, safe='')}@127.0.0.1:{port}/{database}"


class ServerFolder:
    """A temporary folder that runs programs as an ordinary user: PostgreSQL refuses root."""

    def __init__(self):
        self.path = Path(tempfile.mkdtemp(prefix="postroad-postgres-"))
        self._identity = {}
        if os.getuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.path, nobody.pw_uid, nobody.pw_gid)
            self._identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def write(self, name, text):
        (self.path / name).write_text(text)
        (self.path / name).chmod(0o644)

    def start(self, *command):
        with (self.path / "log").open("ab") as log:
            return subprocess.Popen(
                command, cwd=self.path, stdout=log, stderr=log, **self._identity
            )

    def wait_for(self, process, url):
        def answers():
            assert process.poll() is None, self.log
            with suppress(psycopg.OperationalError), psycopg.connect(url):
                return True

        until(answers)

    @property
    def log(self):
        return (self.path / "log").read_text()

    def remove(self):
        shutil.rmtree(self.path)


class Server:
    def __init__(self, standby_of=None):
        self._bin = conda.fetch("postgresql")
        self._folder = ServerFolder()
        self._numbers = count()
        self.port = free_port()
        self._folder.write("password", PASSWORD)
        if standby_of:
            source = url_of(standby_of.port, "postgres")
            program, flags = "pg_basebackup", f"-D data -d {source} -R -c fast --no-sync"
        else:
            program = "initdb"
            flags = f"-D data -U {USER} --pwfile password -A scram-sha-256 -E UTF8 --locale C -N"
        assert self._folder.start(self._bin / program, *flags.split()).wait() == 0, self._folder.log
        self.start()

    def use_tls(self, cert, key):
        data = self._folder.path / "data"
        for source, name in ((cert, "server.crt"), (key, "server.key")):
            shutil.copy(source, data / name)
            shutil.chown(data / name, data.stat().st_uid)
        self.execute("ALTER SYSTEM SET ssl = on")
        self.execute("SELECT pg_reload_conf()")

    def start(self):
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "max_connections=200"]
        flags = ["-D", "data", "-p", str(self.port), *(f"--{each}" for each in settings)]
        self._process = self._folder.start(self._bin / "postgres", *flags)
        self._folder.wait_for(self._process, url_of(self.port, "postgres"))

    def kill(self):
        self._process.send_signal(
            signal.SIGSTOP
        )  # This keeps it from forking while its children are killed.
        parent = psutil.Process(self._process.pid)
        until(lambda: parent.status() == psutil.STATUS_STOPPED)
        children = parent.children()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self._process.kill()
        self._process.wait()
        until(lambda: not any(is_alive(child.pid) for child in children))

    def stop(self):
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()
        self._folder.remove()

    def execute(self, sql):
        with psycopg.connect(url_of(self.port, "postgres"), autocommit=True) as db:
            db.execute(sql)

    @contextmanager
    def rig(self, folder, options=""):
        database = f"test{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {database} {options}")
        try:
            with Proxy(self.port) as proxy:
                yield PostgresRig(self, database, proxy)
        finally:
            self.execute(f"DROP DATABASE {database} WITH (FORCE)")


class PostgresRig(Rig):
    def __init__(self, server, database, proxy):
        self.server, self.database, self.proxy = server, database, proxy
        self.url = url_of(server.port, database)
        self.proxied_url = url_of(proxy.port, database)

    def connect(self, **options):
        return psycopg.connect(self.url, **options)

    def query(self, sql, *parameters):
        with self.connect(autocommit=True) as db:
            cursor = db.execute(sql, parameters or None)
            return cursor.fetchall() if cursor.description else None

    @contextmanager
    def refusing_writes(self):
        self._alter(_REFUSE)
        yield
        self._alter("DROP FUNCTION refuse CASCADE")

    def _alter(self, sql):
        def done():  # It locks several tables, so it can deadlock with a worker.
            with suppress(psycopg.errors.DeadlockDetected):
                self.query(sql)
                return True

        until(done)

    @contextmanager
    def crashed(self):
        self.server.kill()
        try:
            yield
        finally:
            self.server.start()

    @contextmanager
    def pooled(self):
        """The URL of a PgBouncer in transaction mode, with fewer sessions than clients."""
        program = installed("pgbouncer")
        folder, port = ServerFolder(), free_port()
        folder.write("users", f'"{USER}" "{PASSWORD}"\n')
        folder.write(
            "pgbouncer.ini",
            f"[databases]\n{self.database} = host=127.0.0.1 port={self.server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n",
        )
        process = folder.start(program, "pgbouncer.ini")
        try:
            folder.wait_for(process, url_of(port, self.database))
            yield url_of(port, self.database)
        finally:
            process.kill()
            process.wait()
            folder.remove()
