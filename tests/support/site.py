"""One test's deployment: the scenario app on a broker, its workers, and what they did."""

import json
import sys
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from types import SimpleNamespace

from postroad.core.envelope import Envelope, Outgoing, new_id
from postroad.runtime import io_thread
from tests.support import ledger
from tests.support.inline import stats_of
from tests.support.processes import POSTROAD, Process, run_cli
from tests.support.scenario import Scenario
from tests.support.waiting import until


class Site:
    def __init__(self, rig, folder):
        self.rig = rig
        self.folder = folder
        self._processes = []
        self.store = None
        self.deploy()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            print(process.log[-6_000:])  # pytest shows it if the test failed.

    def deploy(self, **config):
        """Set the `Scenario` for sends from now on, and for workers started from now on."""
        self._config = {"folder": str(self.folder), "url": self.rig.url, "store": self.store}
        self._config |= config
        scenario = Scenario(**self._config)
        self.app, self.work = scenario.app, scenario.work

    def use_store(self, *, transactional=False):
        """The broker itself where it will do, and else a SQLite file."""
        store = self.app._registry.connections().store
        if store is None or (transactional and store.outbox is None):
            self.store = f"sqlite:///{self.folder}/store.db"
        self.deploy()
        if transactional:
            ledger.create(self.database)

    @property
    def database(self):
        return self.store or self.rig.url

    @contextmanager
    def store_at_rest(self):
        """A block in which no worker holds the write lock of a separate store."""
        with ledger.connect(self.store) if self.store else nullcontext() as db:
            if db:
                db.execute("BEGIN IMMEDIATE")
            yield

    def spawn(self, command, env=None, **config):
        env = {"SCENARIO": json.dumps(self._config | config)} | (env or {})
        process = Process(command, self.folder / f"process-{len(self._processes)}.log", env)
        self._processes.append(process)
        return process

    def worker(self, *flags, wait=True, **config):
        worker = self.spawn([*POSTROAD, "worker", "tests.support.scenario:app", *flags], **config)
        if wait:
            until(lambda: worker.consumers or not worker.is_running())
            assert worker.consumers, worker.log
        return worker

    def script(self, code, **config):
        """Run Python code that has `scenario` at hand."""
        prelude = "from tests.support.scenario import *\n"
        return self.spawn([sys.executable, "-u", "-c", prelude + code], **config)

    def burst(self, *flags):
        worker = self.worker("--burst", *flags)
        assert worker.wait() == 0
        return worker

    def cli(self, *args, **options):
        env = {"POSTROAD_BROKER": self.rig.url, "POSTROAD_STORE": self.store or ""}
        return run_cli(*args, env=env | options.pop("env", {}), **options)

    def json(self, *args, **options):
        done = self.cli(*args, "--json", **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def dead(self, queue="shop.work"):
        return self.json("dead", "list", queue)

    def stats(self, queue="shop.work"):
        return stats_of(self.app)[queue]

    def send_raw(self, body, key=None):
        """Put any bytes in the task's queue."""
        registry = self.app._registry
        envelope = Envelope(new_id(), "work", key, new_id(), None, 1e9, body)
        message = Outgoing(registry.handlers["shop.work"].spec, envelope)
        assert not io_thread.run(registry.connection().broker.send([message]))
        return envelope.id

    def open(self, gate):
        (self.folder / f"gate-{gate}").touch()

    def records(self, what):
        path = self.folder / "runs.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [record for record in map(json.loads, lines) if record["what"] == what]

    def runs(self, **wanted):
        """The handler calls with these fields, in the order in which they started."""
        ends = {end["run"]: end for end in self.records("end")}
        runs = []
        for start in self.records("start"):
            end = ends.get(start["run"], {"at": None, "error": None})
            ok = end["at"] is not None and end["error"] is None
            run = start | {"ended": end["at"], "error": end["error"], "ok": ok}
            if wanted.items() <= run.items():
                runs.append(SimpleNamespace(**run))
        return runs

    def done(self, **wanted):
        return [run.n for run in self.runs(ok=True, **wanted)]

    def wait_done(self, numbers, **wanted):
        until(lambda: set(numbers) <= set(self.done(**wanted)))

    def wait_started(self, count=1, **wanted):
        until(lambda: len(self.runs(**wanted)) >= count)
        return self.runs(**wanted)

    def assert_key_order(self, **wanted):
        """Numbers rise within each key, a step back is only to resume, and no two runs overlap."""
        by_key = defaultdict(list)
        for run in self.runs(**wanted):
            by_key[run.key].append(run)
        for key, runs in by_key.items():
            numbers = sorted({run.n for run in runs})
            successor = dict(pairwise(numbers))
            assert runs[0].n == numbers[0], f"key {key} started at {runs[0].n}"
            for before, after in pairwise(runs):
                step = f"key {key} went from {before} to {after}"
                assert after.at >= (before.ended or before.at), step
                resumed = after.n <= before.n and (after.redelivered or after.attempt > 1)
                assert resumed or (before.ok and after.n == successor.get(before.n)), step
