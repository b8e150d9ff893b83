"""Runs the load with real processes, and injects one fault after another."""

import json
import os
import random
import re
import signal
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count

from tests.chaos import checker
from tests.support import ledger
from tests.support.inline import stats_of
from tests.support.processes import POSTROAD
from tests.support.waiting import until

TIMEOUT = 300
_LONGEST_FAULT = 4
"""Seconds: twice the lease of the load's handlers."""


class Storm:
    """One chaos run. `faults` lists the methods that each inject one kind of fault."""

    _load = "tests.chaos.load"

    def __init__(self, site, seed, ack="after", ordered=True, burst=50):
        """Each sender sends `burst` messages at a time, up to ten times a second."""
        site.use_store(transactional=True)
        for table in ("orders", "payments"):
            ledger.create(site.database, table)
        self._site, self._rig, self._random = site, site.rig, random.Random(seed)
        self._journal = site.folder / "journal"
        self._journal.touch()
        self._counts, self._counted_bytes = Counter(), 0
        remote = self._rig.features.remote
        plan = {"broker": self._rig.proxied_url if remote else self._rig.url, "store": site.store}
        plan |= {"database": site.database, "journal": str(self._journal)}
        self._plan = plan | {"seed": seed, "ack": ack, "ordered": ordered, "burst": burst}
        self._sender_numbers = count(1)
        self.faults = [self.kill_sender, self.kill_worker, self.kill_worker_process]
        self.faults += [self.freeze_worker, self.fill_storage]
        self.faults += [self.kill_broker, self.cut_connections] if remote else [self.lock_the_file]

    def run(self, messages, faults):
        """Send that many messages, inject that many faults, and return the violations.

        Each round of faults has every kind once, in a new order.
        """
        self._senders = [self._sender() for _ in range(2)]
        self._workers = [self._worker() for _ in range(2)]
        upcoming = []
        for done in range(faults):
            self._wait_for_progress(messages * (done + 1) / faults)
            upcoming = upcoming or self._random.sample(self.faults, len(self.faults))
            fault = upcoming.pop()
            print(f"{time.strftime('%X')} fault {done + 1}: {fault.__name__}")
            self._inject(fault)
        self._stop_senders()
        self._drain()
        return self._check(faults)

    def kill_sender(self):
        self._take(self._senders).kill()
        self._senders.append(self._sender())

    def kill_worker(self):
        self._take(self._workers).kill()
        self._workers.append(self._worker())

    def kill_worker_process(self):
        """Kill a worker process but not its supervisor, which replaces it."""
        worker = self._random.choice(self._workers)
        with suppress(ProcessLookupError):
            os.kill(until(lambda: worker.consumers, TIMEOUT)[-1], signal.SIGKILL)

    def stop_worker(self):
        """Replace a worker as a deploy does, with SIGTERM."""
        worker = self._take(self._workers)
        until(lambda: worker.consumers, TIMEOUT)
        self._workers.append(self._worker())
        assert worker.stop() == 0, worker.log

    def freeze_worker(self):
        worker = self._random.choice(self._workers)
        with self._for_a_while():
            worker.send_to_group(signal.SIGSTOP)
        worker.thaw()

    def fill_storage(self):
        with self._rig.refusing_writes(), self._for_a_while():
            pass

    def lock_the_file(self):
        with self._rig.locked(), self._for_a_while():
            pass

    def kill_broker(self):
        with self._rig.crashed():
            self._rig.proxy.cut()
        self._rig.ensure_recovered()

    def cut_connections(self):
        """Reset every connection, either at once or after dropping its traffic for a while."""
        if self._random.random() < 0.5:
            with self._for_a_while():
                self._rig.proxy.black_hole()
        self._rig.proxy.cut()

    def _inject(self, fault):
        fault()

    @contextmanager
    def _for_a_while(self):
        yield
        time.sleep(self._random.uniform(0.5, _LONGEST_FAULT))  # The fault itself, not a wait.

    def _wait_for_progress(self, accepted):
        """Wait until messages flow again, so that the next fault hits work in progress."""
        done_before = self._count("done")
        until(lambda: self._count("done") > done_before + 100, TIMEOUT)
        until(lambda: self._count("accepted") >= accepted, TIMEOUT)

    def _count(self, *kinds):
        time.sleep(0.1)  # Reading the journal too often would take the CPU from the workers.
        with self._journal.open("rb") as journal:
            journal.seek(self._counted_bytes)
            whole_lines, _, _ = journal.read().rpartition(b"\n")
        self._counted_bytes += len(whole_lines)
        self._counts.update(re.findall(rb'\n\["(\w+)"', whole_lines))
        return sum(self._counts[kind.encode()] for kind in kinds)

    def _stop_senders(self):
        for sender in self._senders:
            assert sender.is_running(), sender.log
            sender.kill()

    def _drain(self):
        for worker in self._workers:
            until(lambda worker=worker: worker.consumers, TIMEOUT)
            assert worker.is_running(), worker.log
            assert worker.stop() == 0, worker.log
        last = self._worker("--burst")
        self._wait_while_working(lambda: not last.is_running())

    def _wait_while_working(self, is_over, kinds=("done",)):
        """A long storm can leave a long backlog, so each entry of `kinds` moves the deadline."""
        progress, deadline = None, 0
        while not is_over():
            if (latest := self._count(*kinds)) != progress:
                progress, deadline = latest, time.monotonic() + TIMEOUT
            assert time.monotonic() < deadline, f"no work was finished for {TIMEOUT} s"

    def _violations(self, entries, orders, payments):
        return checker.violations(entries, orders, payments)

    def _check(self, faults):
        tables = (ledger.rows(self._site.database, name) for name in ("orders", "payments"))
        found = self._violations(checker.read(self._journal), *tables)
        queues = stats_of(self._site.app)
        found["dead-lettered"] = [
            e["id"] for q in queues if queues[q].dead for e in self._site.dead(q)
        ]
        counts = ", ".join(f"{len(numbers)} {kind}" for kind, numbers in found.items())
        print(f"{self._count('accepted'):,} messages, {faults} faults: {counts}")
        return {kind: numbers for kind, numbers in found.items() if numbers}

    def _take(self, processes):
        return processes.pop(self._random.randrange(len(processes)))

    @property
    def _env(self):
        return {"CHAOS": json.dumps(self._plan)}

    def _sender(self):
        command = [sys.executable, "-m", self._load, str(next(self._sender_numbers))]
        return self._site.spawn(command, self._env)

    def _worker(self, *flags):
        return self._site.spawn([*POSTROAD, "worker", f"{self._load}:app", *flags], self._env)
