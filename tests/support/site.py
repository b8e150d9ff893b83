"""One test's deployment: the scenario app on a broker, its workers, and what they did."""

import json
import sys
from collections import defaultdict
from contextlib import contextmanager, nullcontext, suppress
from itertools import pairwise
from textwrap import dedent
from types import SimpleNamespace

from postroad.core.envelope import Envelope, Outgoing, new_id
from postroad.runtime import io_thread
from tests.support import crash_points, ledger
from tests.support.cli import call_cli
from tests.support.inline import stats_of
from tests.support.processes import POSTROAD, Process, run_cli
from tests.support.scenario import Scenario
from tests.support.waiting import until


class Site:
    """Sends through the scenario app, starts its workers, and reads what their handlers did."""

    def __init__(self, rig, folder):
        self.rig = rig
        self.folder = folder
        self._processes = []
        self._records = defaultdict(list)
        self._bytes_read = 0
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
        self.app, self.work, self.tasks = scenario.app, scenario.work, scenario.tasks
        self.flow = scenario.flow

    def use_store(self, *, transactional=False):
        """Give the app a store: the broker if it can be one, and otherwise a SQLite file."""
        store = self.app._registry.connections().store
        if store is None or (transactional and store.outbox is None):
            self.store = f"sqlite:///{self.folder}/store.db"
        self.deploy()
        if transactional:
            ledger.create(self.database)

    @property
    def database(self):
        """The URL of the database that the application's own transactions use."""
        return self.store or self.rig.url

    @contextmanager
    def store_at_rest(self):
        """A block in which no worker holds the write lock of a separate store."""
        with ledger.connect(self.store) if self.store else nullcontext() as db:
            if db:
                db.execute("BEGIN IMMEDIATE")
            yield

    def spawn(self, command, env=None, **config):
        """Start a process that is killed when the test ends."""
        env = {"SCENARIO": json.dumps(self._config | config)} | (env or {})
        process = Process(command, self.folder / f"process-{len(self._processes)}.log", env)
        self._processes.append(process)
        return process

    def worker(self, *flags, wait=True, **config):
        """Start `postroad worker`. `config` overrides `deploy` for this worker alone.

        It may also have `shorten`, a list of names from `short_waits`, and `may_crash`,
        which makes it obey `crash_at`.
        """
        worker = self.spawn([*POSTROAD, "worker", "tests.support.scenario:app", *flags], **config)
        if wait:
            until(lambda: worker.consumers or not worker.is_running())
            assert worker.consumers, worker.log
        return worker

    def extended_worker(self, code, *flags, **config):
        """Start a worker for the module `extended`, which is the scenario module and `code`."""
        source = "from tests.support.scenario import *\n" + dedent(code)
        (self.folder / "extended.py").write_text(source)
        command = [*POSTROAD, "worker", "extended:app", *flags]
        return self.spawn(command, env={"PYTHONPATH": str(self.folder)}, **config)

    def script(self, code, env=None, **config):
        """Start a Python process that runs `code` with the scenario module's names imported."""
        prelude = "from tests.support.scenario import *\n"
        return self.spawn([sys.executable, "-u", "-c", prelude + code], env, **config)

    def burst(self, *flags):
        """Run a worker until it has emptied its queues and written all of its history."""
        worker = self.worker("--burst", *flags, waits_for_history=True)
        assert worker.wait() == 0
        return worker

    def cli(self, *args, env=None, **options):
        """Run a `postroad` command on this broker, as a process."""
        return run_cli(*args, env=self._cli_environment(env), **options)

    def json(self, *args, env=None, **options):
        """Call a `postroad` command in this process, and parse its `--json` output."""
        done = call_cli(*args, "--json", env=self._cli_environment(env), **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def _cli_environment(self, more):
        return {"POSTROAD_BROKER": self.rig.url, "POSTROAD_STORE": self.store or ""} | (more or {})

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

    def set_crashes(self, count):
        """On SQLite: make it look as if this many workers had died holding each message."""
        with ledger.connect(self.rig.url) as db:
            db.execute("UPDATE postroad_messages SET crashes = ?", [count])

    def crash_counts(self):
        """On SQLite: the crash count of each message that is left."""
        with ledger.connect(self.rig.url) as db:
            return [count for (count,) in db.execute("SELECT crashes FROM postroad_messages")]

    def work_message(self, n):
        """A message for the task, which the test stores by its own means."""
        envelope = Envelope(new_id(), "work", None, new_id(), None, 1e9, b'{"n":%d}' % n)
        return Outgoing(self.work._handler.spec, envelope)

    def open(self, gate):
        """Release the handlers whose script waits for this gate."""
        (self.folder / f"gate-{gate}").touch()

    def crash_at(self, *points):
        """Arm these `crash_points`, each for one crash."""
        assert set(points) <= crash_points.POINTS
        for point in points:
            (self.folder / f"crash {point}").touch()

    def crashes_left(self):
        """The armed points that no process has reached."""
        return [file.name for file in self.folder.glob("crash *")]

    def records(self, what):
        """What handlers have written down of one kind: "start", "end" or "recover"."""
        with suppress(FileNotFoundError), (self.folder / "runs.jsonl").open("rb") as file:
            file.seek(self._bytes_read)
            for line in file.read().split(b"\n")[:-1]:  # The last one may be half written.
                record = json.loads(line)
                self._records[record["what"]].append(record)
                self._bytes_read += len(line) + 1
        return list(self._records[what])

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
        """The numbers of the messages whose handler returned, repeats included."""
        return [run.n for run in self.runs(ok=True, **wanted)]

    def last_runs(self, numbers):
        """The id of each message's latest run. A result that differs shows a run after its end."""
        return [self.runs(n=n)[-1].run for n in numbers]

    def wait_done(self, numbers, **wanted):
        until(lambda: set(numbers) <= set(self.done(**wanted)))

    def wait_started(self, count=1, **wanted):
        until(lambda: len(self.runs(**wanted)) >= count)
        return self.runs(**wanted)

    def assert_key_order(self, **wanted):
        """Within a key, runs never overlap, and numbers rise except at a retry or a redelivery."""
        by_key = defaultdict(list)
        for run in self.runs(**wanted):
            by_key[run.key].append(run)
        has_an_order = any(len({run.n for run in runs}) > 1 for runs in by_key.values())
        assert has_an_order, f"no key has runs of two messages that match {wanted}"
        for key, runs in by_key.items():
            numbers = sorted({run.n for run in runs})
            successor = dict(pairwise(numbers))
            assert runs[0].n == numbers[0], f"key {key} started at {runs[0].n}"
            for before, after in pairwise(runs):
                step = f"key {key} went from {before} to {after}"
                assert after.at >= (before.ended or before.at), step
                resumed = after.n <= before.n and (after.redelivered or after.attempt > 1)
                resumed |= after.n == before.n and before.error == "Snooze"
                assert resumed or (before.ok and after.n == successor.get(before.n)), step

    def assert_none_finished_early(self, keys):
        """Each key's messages first finished in order. One that was sent again may repeat later."""
        for key in keys:
            firsts = list(dict.fromkeys(self.done(key=key)))
            assert len(firsts) > 1, f"key {key} has no order to check"
            assert firsts == sorted(firsts)
