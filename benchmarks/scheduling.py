"""Debouncing a large backlog, and sending the ticks of many stored schedules."""

import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import RunnerProcess, fresh_url, measure

MODULE = "postroad_scheduling"
SENDS, KEYS = 100_000, 100
SCHEDULES, DUE, WORKERS = 100_000, 1_000, 3


def debounce(backend, server, rounds):
    for _ in range(rounds):
        with fresh_settings(backend, server) as settings:
            measure(MODULE, "fill", **settings, count=SENDS, keys=KEYS)
            with _worker(settings | {"flags": ["--burst"]}) as worker:
                started_at = time.time()
                worker.process.stdout.read()
                seconds = time.time() - started_at
            numbers = [n for n, _ in _calls(settings)]
        runs = Counter(n % KEYS for n in numbers)
        last = {n % KEYS: n for n in numbers}
        yield (
            f"{SENDS:,} sends over {KEYS} keys: {len(numbers):,} runs in {seconds:.1f} s, at most"
            f" {max(runs.values())} for a key; {sum(n >= SENDS - KEYS for n in last.values())}"
            " keys ended with their last payload"
        )


def schedules(backend, server, rounds):
    for _ in range(rounds):
        with fresh_settings(backend, server) as settings, ExitStack() as stack:
            first = stack.enter_context(_worker(settings))
            measure(MODULE, "fill", **settings, count=10)
            with_ten = first.cpu_share(seconds=10)
            measure(MODULE, "fill", **settings, count=SCHEDULES)
            with_all = first.cpu_share(seconds=10)
            for _ in range(WORKERS - 1):
                stack.enter_context(_worker(settings))
            due_at = int(time.time()) + 10
            measure(MODULE, "fill", **settings, count=DUE, due_at=due_at)
            # Long enough to see a tick that a second worker has sent again.
            time.sleep(due_at + 10 - time.time())
            calls = _calls(settings)
        yield (
            f"{len({n for n, _ in calls}):,} of {DUE:,} due schedules ran, in {len(calls):,} calls,"
            f" the last {max(at for _, at in calls) - due_at:.2f} s after the tick; an idle worker"
            f" uses {with_all:.1%} of a core with {SCHEDULES:,}, and {with_ten:.1%} with 10"
        )


@contextmanager
def fresh_settings(backend, server):
    with fresh_url(server) as url, TemporaryDirectory() as folder:
        is_store = backend in ("sqlite", "postgres", "redis")
        store = None if is_store else f"sqlite:///{folder}/store.db"
        yield {"url": url, "store": store, "calls": f"{folder}/calls"}


@contextmanager
def _worker(settings):
    with RunnerProcess(MODULE, "drain", **settings, count=0) as worker:
        worker.line_with("Consuming from")
        yield worker


def _calls(settings):
    lines = Path(settings["calls"]).read_text().splitlines()
    return [(int(n), float(at)) for n, at in map(str.split, lines)]
