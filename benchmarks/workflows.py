"""Compares results and workflows with those of the peers. Each has one worker and no-op steps."""

import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory

from benchmarks import comparisons
from benchmarks.harness import RunnerProcess, fresh_url, interleaved, measure

IMPLEMENTATIONS = {
    "postroad": ("postroad_workflows", {}),
    "celery": ("celery_workflows", {}),
    "taskiq": ("redis_taskiq", {"keep_results": True}),
    "dbos": ("dbos_workflows", {"queued": True}),
    "dbos-in-process": ("dbos_workflows", {"queued": False}),
}
RESULT_PEERS = {"redis": ["celery", "taskiq"]}
FAN_OUT_PEERS = {"redis": ["celery"], "postgres": ["dbos"]}
CHAIN_PEERS = {"redis": ["celery"], "postgres": ["dbos", "dbos-in-process"]}
CHAIN_LENGTH = 10


@dataclass
class Bench:
    backend: str
    server: object
    rounds: int
    implementations: list[str]
    scale: float

    def scaled(self, count):
        return max(round(count * self.scale), 2)

    @contextmanager
    def fresh(self, name):
        """The module of an implementation, and its settings for an empty broker and store."""
        module, settings = IMPLEMENTATIONS[name]
        with fresh_url(self.server) as url, TemporaryDirectory() as folder:
            is_store = self.backend in ("sqlite", "postgres", "redis")
            store = None if is_store else f"sqlite:///{folder}/store.db"
            yield module, settings | {"url": url, "store": store, "count": 0}

    def time(self, name, call, *arguments, repeats=1):
        """The median time of a function of the implementation, while its worker runs."""
        with self.fresh(name) as (module, settings), RunnerProcess(module, "drain", **settings):
            settings |= {"call": call, "arguments": arguments, "repeats": repeats}
            return measure(module, "time", **settings)

    def compare(self, peers, trial, describe):
        """A line for each implementation. `trial(name)` measures `seconds`."""
        names = ["postroad", *peers.get(self.backend, [])]
        trials = {name: partial(trial, name) for name in names if name in self.implementations}
        found = {name: each["seconds"] for name, each in interleaved(self.rounds, trials).items()}
        for name, seconds in found.items():
            line = f"{name:<15} {describe(seconds)}"
            if name != "postroad" and "postroad" in found:
                line += f"; Postroad is {seconds / found['postroad']:.2f}x as fast"
            yield line


def drain(bench):
    def trial(name):
        with bench.fresh(name) as (module, settings):
            settings["count"] = count
            measure(module, "fill", **settings)
            return {"seconds": count / measure(module, "drain", **settings)["drain"]}

    count = bench.scaled(comparisons.BACKLOG)
    return bench.compare(RESULT_PEERS, trial, lambda s: f"{count / s:>7,.0f} results/s")


def round_trip(bench):
    def trial(name):
        return bench.time(name, "round_trip", repeats=bench.scaled(200))

    return bench.compare(RESULT_PEERS, trial, _milliseconds)


def fan_out(bench):
    def trial(name):
        return bench.time(name, "fan_out", steps)

    steps = bench.scaled(2_000)
    return bench.compare(FAN_OUT_PEERS, trial, partial(_steps_per_second, steps))


def large_fan_out(bench):
    if "postroad" in bench.implementations:
        few, many = bench.scaled(2_000), bench.scaled(20_000)
        trials = {n: partial(bench.time, "postroad", "fan_out", n) for n in (few, many)}
        found = interleaved(bench.rounds, trials)
        short, long = found[few]["seconds"], found[many]["seconds"]
        yield f"{_steps_per_second(many, long)}, {long / short:.1f} times the time of {few:,}"


def chains(bench):
    def trial(name):
        return bench.time(name, "chains", count, CHAIN_LENGTH)

    count = bench.scaled(200)
    return bench.compare(CHAIN_PEERS, trial, partial(_steps_per_second, count * CHAIN_LENGTH))


def idle_chain(bench):
    def trial(name):
        return bench.time(name, "idle_chain", CHAIN_LENGTH, repeats=bench.scaled(30))

    return bench.compare(CHAIN_PEERS, trial, _milliseconds)


def sleeping(bench):
    if "postroad" not in bench.implementations:
        return
    count = bench.scaled(100_000)
    with bench.fresh("postroad") as (module, settings):
        settings |= {"count": count, "sleeping": True}
        with RunnerProcess(module, "drain", **settings) as worker:
            worker.line_with("Consuming from")
            measure(module, "fill", **settings)
            found = worker.result()
            time.sleep(5)
            cpu = worker.cpu_share(seconds=10)
    yield (
        f"{count:,} workflows use {cpu:.1%} of a core; {found.get('early_mib', 0):.0f} MiB"
        f" when a tenth were asleep, and {found['mib']:.0f} MiB when all were"
    )


def no_result(bench):
    if "postroad" in bench.implementations:
        count = bench.scaled(comparisons.BACKLOG)
        yield from comparisons.release(bench.backend, bench.server, bench.rounds, count)


ROWS = {
    row.__name__: row
    for row in (drain, round_trip, fan_out, large_fan_out, chains, idle_chain, sleeping, no_result)
}


def workflows(backend, server, rounds, *, rows, implementations, scale):
    bench = Bench(backend, server, rounds, implementations, scale)
    for row in rows:
        for line in ROWS[row](bench):
            yield f"{row:<13} {line}"


def _milliseconds(seconds):
    return f"{seconds * 1_000:>7.1f} ms"


def _steps_per_second(steps, seconds):
    return f"{steps / seconds:>7,.0f} steps/s ({steps:,} in {seconds:.2f} s)"
