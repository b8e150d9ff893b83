"""Measures Postroad alone: idle CPU, start time, memory, fairness, backlogs and prefetch tuning."""

import time
from functools import partial

from benchmarks.comparisons import BACKLOG
from benchmarks.harness import RunnerProcess, fill_and_drain, fresh_url, interleaved, measure

BACKLOGS = {
    "1,000,000 delayed": (1_000_000, {"delay": "1d"}, {}),
    "100,000 of one stuck key": (100_000, {"keys": 1_000, "stuck": True}, {"keys": 1_000}),
}
LOADS = {
    "quick": (20_000, {}),
    "10 ms of I/O": (2_000, {"sleep": 0.01}),
    "100 kB": (1_500, {"bytes": 100_000}),
}


def idle(backend, server, _):
    handlers = 20 if backend == "kafka" else 200  # On Kafka, each one has its own clients.
    with (
        fresh_url(server) as url,
        RunnerProcess(
            "postroad_app", "drain", url=url, count=0, idle_handlers=handlers - 1
        ) as worker,
    ):
        worker.line_with("Consuming from")
        time.sleep(5)
        yield f"{handlers} handlers use {worker.cpu_share(seconds=10):.1%} of a core"


def start(backend, server, _):
    settings = {"count": 20 if backend == "kafka" else 500}
    with fresh_url(server) as url:
        measure("postroad_task_types", "fill", url=url, **settings)  # This creates the queues.
        launched_at = time.perf_counter()
        with RunnerProcess("postroad_task_types", "drain", url=url, **settings) as worker:
            worker.result()
            seconds = time.perf_counter() - launched_at
    yield f"a new worker has run one of each of {settings['count']} tasks after {seconds:.1f} s"


def memory(backend, server, _):
    before, deep, after = (fill_and_drain(server, n) for n in (BACKLOG, 1_000_000, BACKLOG))
    plain = (before["drain"] + after["drain"]) / 2
    yield (
        f"1,000,000 waiting: {deep['drain']:,.0f}/s, {deep['drain'] / plain:.0%} of {plain:,.0f}/s,"
        f" {deep['early_mib']:.0f} MiB after a tenth, {deep['mib']:.0f} at the end"
    )
    if backend != "kafka":  # Its messages are under 1 MiB.
        large = fill_and_drain(server, 100, bytes=5_000_000, sleep=0.05)
        yield f"5 MB messages: {large['mib']:.0f} MiB"


def fairness(_, server, __):
    settings = {"count": 400, "sleep": 1, "processes": 4, "on_handled": "announce"}
    with (
        fresh_url(server) as url,
        RunnerProcess("postroad_app", "drain", url=url, **settings) as workers,
    ):
        for _ in range(4):
            workers.line_with("Consuming from")
        measure("postroad_app", "fill", url=url, **settings)
        ends = [workers.result()["at"] for _ in range(400)]
    yield f"four workers take {max(ends) - min(ends) + 1:.1f} s for what ideally takes 10 s"


def backlogs(backend, server, rounds):
    def trial(url, settings):
        measure("postroad_app", "fill", url=url, count=40_000, **settings)
        return measure("postroad_app", "drain", url=url, count=40_000, **settings)

    # These two keep delays in other queues, and let a stuck key hold up its partition.
    for label, (size, backlog_settings, settings) in (
        BACKLOGS.items() if backend not in ("rabbitmq", "kafka") else ()
    ):
        with fresh_url(server) as clear, fresh_url(server) as backlogged:
            measure("postroad_app", "fill", url=backlogged, count=size, **backlog_settings)
            found = interleaved(
                rounds, {u: partial(trial, u, settings) for u in (clear, backlogged)}
            )
        without, behind = found[clear]["drain"], found[backlogged]["drain"]
        yield f"behind {label}: {behind:,.0f}/s, {behind / without:.0%} of {without:,.0f}/s"


def tuning(backend, server, _):
    for label, (count, settings) in LOADS.items() if backend == "rabbitmq" else ():
        for ack in ("after", "before"):
            rates = []
            for prefetch in (1, 16, 256, None):
                options = {"ack": ack} | ({"prefetch": prefetch} if prefetch else {})
                share = count // 10 if prefetch == 1 else count
                rate = fill_and_drain(server, share, options=options, **settings)["drain"]
                rates.append(f"{prefetch or 'automatic'}: {rate:,.0f}/s")
            yield f"{label}, ack {ack}, by prefetch {', '.join(rates)}"
