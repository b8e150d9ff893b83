"""Tenants: the wait behind another's backlog, the cost of turns, and the cost of a limited one."""

from functools import partial

from benchmarks.harness import RunnerProcess, interleaved, measure
from benchmarks.scheduling import fresh_settings

MODULE = "postroad_tenants"
TURNS = {"tenant": "customer"}
NEWCOMERS = 120


def tenants(backend, server, rounds, scale):
    for part in (_newcomers, _many_tenants, _limited_tenant):
        yield from part(backend, server, rounds, scale)


def _newcomers(backend, server, rounds, scale):
    backlog = int(1_000_000 * scale)
    for _ in range(rounds):
        with fresh_settings(backend, server) as settings:
            settings |= {"options": TURNS}
            measure(MODULE, "fill", **settings, count=backlog)
            settings |= {"count": NEWCOMERS, "on_handled": "latency"}
            with RunnerProcess(MODULE, "drain", **settings) as worker:
                worker.line_with("Consuming from")
                measure(MODULE, "trickle", **settings)
                waits = worker.result()
        yield (
            f"behind {backlog:,} messages of one tenant, another's first starts after"
            f" {waits['p50']:.0f} ms at the median, and {waits['p99']:.0f} ms at p99"
        )


def _many_tenants(backend, server, rounds, scale):
    drain = partial(_drain, backend, server, count=int(100_000 * scale), tenants=10_000)
    layouts = {
        "interleaved": partial(drain, TURNS),
        "sent one after another": partial(drain, TURNS, together=True),
    }
    rates = interleaved(rounds, {"plain": partial(drain, {})} | layouts)
    plain = rates["plain"]["drain"]
    for layout in layouts:
        rate = rates[layout]["drain"]
        yield f"{rate:,.0f}/s with 10,000 tenants {layout}, {rate / plain:.0%} of {plain:,.0f}/s"


def _limited_tenant(backend, server, rounds, scale):
    backlog, options = int(100_000 * scale), TURNS | {"tenant_concurrency": 2}
    drain = partial(_drain, backend, server, options, count=int(40_000 * scale), tenants=100)
    rates = interleaved(rounds, {"alone": drain, "beside": partial(drain, backlog=backlog)})
    alone, beside = rates["alone"]["drain"], rates["beside"]["drain"]
    yield (
        f"100 tenants drain at {alone:,.0f}/s, and at {beside / alone:.0%} of that beside one at"
        f" its limit with {backlog:,} waiting, which costs an idle worker"
        f" {rates['beside']['idle']:.1%} of a core"
    )


def _drain(backend, server, options, count, tenants, backlog=0, together=False):
    with fresh_settings(backend, server) as settings:
        settings |= {"options": options, "backlog_hangs": True}
        if backlog:
            measure(MODULE, "fill", **settings, count=backlog)
        measure(MODULE, "fill", **settings, count=count, tenants=tenants, together=together)
        with RunnerProcess(MODULE, "drain", **settings, count=count) as worker:
            rate = worker.result()["drain"]
            return {"drain": rate, "idle": worker.cpu_share(seconds=4) if backlog else 0}
