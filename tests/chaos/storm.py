"""Runs the load with real processes, and makes one thing after another go wrong."""

import json
import os
import random
import signal
import sys
import time
from contextlib import contextmanager, suppress
from itertools import count

from tests.chaos import checker
from tests.support import ledger
from tests.support.inline import stats_of
from tests.support.processes import POSTROAD
from tests.support.waiting import until

_TIMEOUT = 300
_LONGEST_FAULT = 4
"""Twice the lease."""


class Storm:
    def __init__(self, site, seed, ack="after", ordered=True):
        site.use_store(transactional=True)
        for table in ("orders", "payments"):
            ledger.create(site.database, table)
        self._site, self._rig, self._chance = site, site.rig, random.Random(seed)
        self._diary = site.folder / "diary"
        self._diary.touch()
        remote = self._rig.features.remote
        plan = {"broker": self._rig.proxied_url if remote else self._rig.url, "store": site.store}
        plan |= {"database": site.database, "diary": str(self._diary)}
        self._env = {"CHAOS": json.dumps(plan | {"seed": seed, "ack": ack, "ordered": ordered})}
        self._sender_numbers = count(1)
        self.faults = [self.kill_sender, self.kill_worker, self.kill_worker_process]
        self.faults += [self.freeze_worker, self.fill_storage]
        self.faults += [self.kill_broker, self.cut_connections] if remote else [self.hog_the_file]

    def run(self, messages, faults):
        """Until there have been that many of both. Each round has every fault, in a new order."""
        self._senders = [self._sender() for _ in range(2)]
        self._workers = [self._worker() for _ in range(2)]
        coming = []
        for done in range(faults):
            self._let_it_recover(messages * (done + 1) / faults)
            coming = coming or self._chance.sample(self.faults, len(self.faults))
            fault = coming.pop()
            print(f"{time.strftime('%X')} fault {done + 1}: {fault.__name__}")
            fault()
        return self._judge(faults)

    def kill_sender(self):
        self._take(self._senders).kill()
        self._senders.append(self._sender())

    def kill_worker(self):
        self._take(self._workers).kill()
        self._workers.append(self._worker())

    def kill_worker_process(self):
        """Its supervisor lives, and replaces it."""
        worker = self._chance.choice(self._workers)
        with suppress(ProcessLookupError):
            os.kill(until(lambda: worker.consumers, _TIMEOUT)[-1], signal.SIGKILL)

    def freeze_worker(self):
        worker = self._chance.choice(self._workers)
        with self._lasting():
            worker.send_to_group(signal.SIGSTOP)
        worker.thaw()

    def fill_storage(self):
        with self._rig.refusing_writes(), self._lasting():
            pass

    def hog_the_file(self):
        with self._rig.locked(), self._lasting():
            pass

    def kill_broker(self):
        with self._rig.crashed():
            self._rig.proxy.cut()

    def cut_connections(self):
        """With a reset, at once or after a silence."""
        if self._chance.random() < 0.5:
            with self._lasting():
                self._rig.proxy.black_hole()
        self._rig.proxy.cut()

    @contextmanager
    def _lasting(self):
        yield
        time.sleep(self._chance.uniform(0.5, _LONGEST_FAULT))  # The fault itself, not a wait.

    def _let_it_recover(self, accepted):
        """So that the next fault strikes work in progress."""
        done_before = self._count("done")
        until(lambda: self._count("done") > done_before + 100, _TIMEOUT)
        until(lambda: self._count("accepted") >= accepted, _TIMEOUT)

    def _count(self, what):
        time.sleep(0.1)  # Reading the diary costs what the workers need.
        return self._diary.read_bytes().count(f'["{what}"'.encode())

    def _judge(self, faults):
        for sender in self._senders:
            assert sender.is_running(), sender.log
            sender.kill()
        for worker in self._workers:
            until(lambda worker=worker: worker.consumers, _TIMEOUT)
            assert worker.is_running(), worker.log
            assert worker.stop() == 0, worker.log
        last = self._worker("--burst")
        until(lambda: not last.is_running(), _TIMEOUT)
        entries = checker.read(self._diary)
        tables = (ledger.rows(self._site.database, name) for name in ("orders", "payments"))
        found = checker.violations(entries, *tables)
        queues = stats_of(self._site.app)
        found["dead-lettered"] = [
            e["id"] for q in queues if queues[q].dead for e in self._site.dead(q)
        ]
        counts = ", ".join(f"{len(numbers)} {harm}" for harm, numbers in found.items())
        print(f"{self._count('accepted'):,} messages, {faults} faults: {counts}")
        return {harm: numbers for harm, numbers in found.items() if numbers}

    def _take(self, processes):
        return processes.pop(self._chance.randrange(len(processes)))

    def _sender(self):
        command = [sys.executable, "-m", "tests.chaos.load", str(next(self._sender_numbers))]
        return self._site.spawn(command, self._env)

    def _worker(self, *flags):
        return self._site.spawn([*POSTROAD, "worker", "tests.chaos.load:app", *flags], self._env)
