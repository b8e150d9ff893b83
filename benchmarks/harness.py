"""Runs each implementation in a process of its own, on an empty broker."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from tempfile import NamedTemporaryFile, TemporaryDirectory

import psutil

ROOT = Path(__file__).parents[1]
PEER_PYTHON = ROOT / ".venv-peers/bin/python"
TIME_LIMIT = 300


class RunnerProcess:
    """A running `benchmarks.runner`."""

    def __init__(self, implementation, phase, **settings):
        self._is_postroad = implementation.startswith("postroad")
        python = sys.executable if self._is_postroad else PEER_PYTHON
        self.process = subprocess.Popen(
            [python, "-m", "benchmarks.runner", implementation, phase],
            env=os.environ | {"BENCH": json.dumps(settings)} | settings.get("env", {}),
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._limit = threading.Timer(TIME_LIMIT, self._signal, [signal.SIGKILL])
        self._limit.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # Postroad stops cleanly, so that the next round finds no leases left over.
        self._signal(signal.SIGTERM if self._is_postroad else signal.SIGKILL)
        self.process.communicate()
        self._limit.cancel()

    def line_with(self, text):
        output = deque(maxlen=30)
        for line in self.process.stdout:
            if text in line:
                return line
            output.append(line)
        sys.exit(f"{self.process.args} never said {text}:\n{''.join(output)}")

    def result(self):
        return json.loads(self.line_with("RESULT").removeprefix("RESULT"))

    def cpu_share(self, seconds):
        """How much of a core the process and its children use over the next seconds."""
        supervisor = psutil.Process(self.process.pid)
        processes = [supervisor, *supervisor.children(recursive=True)]
        before = sum(sum(each.cpu_times()[:2]) for each in processes)
        time.sleep(seconds)
        return (sum(sum(each.cpu_times()[:2]) for each in processes) - before) / seconds

    def _signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


def measure(implementation, phase, **settings):
    with RunnerProcess(implementation, phase, **settings) as running:
        return running.result()


def fill_and_drain(server, count, **settings):
    with fresh_url(server) as url:
        measure(
            "postroad_app", "fill", url=url, count=count // settings.get("groups", 1), **settings
        )
        return measure("postroad_app", "drain", url=url, count=count, **settings)


def drain_across_processes(server, implementation, count, **settings):
    """The rate of handlers that may run in several processes. The first tenth is a warm-up."""

    def reached(calls):
        while (done := os.fstat(tally.fileno()).st_size) < calls:
            if worker.process.poll() is not None:
                worker.result()  # This exits, and shows what the worker printed.
            time.sleep(0.005)
        return done, time.perf_counter()

    with fresh_url(server) as url, NamedTemporaryFile() as tally:
        measure(implementation, "fill", url=url, count=count, **settings)
        settings |= {"url": url, "count": count, "tally": tally.name}
        with RunnerProcess(implementation, "drain", **settings) as worker:
            (first, started_at), (last, ended_at) = reached(count // 10), reached(count)
    return {"drain": (last - first) / (ended_at - started_at)}


@contextmanager
def fresh_url(server):
    with TemporaryDirectory() as folder, server.rig(Path(folder)) as rig:
        yield rig.url


def interleaved(rounds, trials):
    """Run each trial once a round. Return the median of each of its figures."""
    results = [{name: trial() for name, trial in trials.items()} for _ in range(rounds)]
    return {
        name: {key: median(each[name][key] for each in results) for key in figures}
        for name, figures in results[0].items()
    }
