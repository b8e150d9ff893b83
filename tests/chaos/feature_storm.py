"""The storm for `feature_load`, which also kills child processes and reads every result."""

import json
import sys
import time
from contextlib import suppress

import psutil

from tests.chaos import checker, feature_checker
from tests.chaos.storm import Storm
from tests.support.rigs.kafka import QUICK


class FeatureStorm(Storm):
    _load = "tests.chaos.feature_load"
    _LONGEST_QUIET = 45
    """Seconds without a new entry in the journal, after which the work counts as stopped."""

    def __init__(self, site, seed, burst=50, plain_per_round=5):
        """Each round has 28 messages that use a feature, and `plain_per_round` that use none."""
        super().__init__(site, seed, burst=burst)
        self._plan["plain_per_round"] = plain_per_round
        self.faults += [self.kill_children, self.stop_worker]
        if self._plan["broker"].startswith("redis"):
            self._plan["store"] = None  # Redis keeps the records, so there are no transactions.
        if self._plan["broker"].startswith("kafka"):
            # A worker joins about 60 groups here. With the tests' quick heartbeats and timeouts,
            # rejoining them all after a fault takes more CPU than a small machine has.
            default_timing = dict.fromkeys(QUICK)
            self._plan["broker"] = self._rig.url_with(default_timing, port=self._rig.proxy.port)

    def kill_children(self):
        """Kill the processes in which one worker runs isolated handlers and suspects."""
        worker = self._random.choice(self._workers)
        for process in psutil.Process(worker.pid).children():
            with suppress(psutil.NoSuchProcess):
                for child in process.children():
                    child.kill()

    def _inject(self, fault):
        began = time.time()
        fault()
        with self._journal.open("a") as journal:
            journal.write("\n" + json.dumps(["fault", fault.__name__, [began, time.time()]]))

    def _drain(self):
        """The workers that went through the storm must finish its work, with no restart."""
        self._read_results(wait=self._LONGEST_QUIET)
        self._wait_while_working(self._has_work_ended)
        super()._drain()
        self._read_results(wait=0)

    def _has_work_ended(self):
        quiet = time.time() - self._journal.stat().st_mtime
        if quiet < 1:  # A long journal is costly to check, so wait for a pause in the work.
            return False
        self._left_undone = feature_checker.violations(checker.read(self._journal), [], [])["lost"]
        return not self._left_undone or quiet > self._LONGEST_QUIET

    def _read_results(self, wait):
        reader = self._site.spawn([sys.executable, "-m", self._load, "read", str(wait)], self._env)
        self._wait_while_working(lambda: not reader.is_running(), kinds=("done", "status"))
        assert reader.wait() == 0, reader.log

    def _violations(self, entries, orders, payments):
        found = feature_checker.violations(entries, orders, payments)
        return found | {"left until a restart": self._left_undone}


class BrokenStorm(FeatureStorm):
    """Kills workers whose Postroad has one of the defects in `broken_load`."""

    _load = "tests.chaos.broken_load"
    _LONGEST_QUIET = 10

    def __init__(self, site, seed, defect):
        super().__init__(site, seed)
        self._plan["defect"] = defect
        self.faults = [self.kill_worker]
