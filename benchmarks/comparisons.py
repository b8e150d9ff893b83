"""Compares Postroad with its peers and a bare client loop, and measures each feature's cost."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import (
    RunnerProcess,
    drain_across_processes,
    fill_and_drain,
    fresh_url,
    interleaved,
    measure,
)
from tests.support.releases import unpack_release

PEERS = {
    "sqlite": ["Huey"],
    "postgres": ["PgQueuer"],
    "rabbitmq": ["Dramatiq", "FastStream"],
    "redis": ["Taskiq", "FastStream"],
    "kafka": ["FastStream"],
}
BACKLOG = 30_000
"""Messages a round. The same for all, since rates change with the depth of a queue."""

RELEASE = "e0d7994"
"""The commit that `release` compares with."""

FEATURES = {
    "plain": {},
    "sync handler": {"sync": True},
    "1,000 keys": {"keys": 1_000},
    "a key each": {"keys": 10**9},
    "four groups": {"groups": 4},
    "once": {"options": {"once": True}},
    "history on": {"history": "24h"},
}

drain_rates = {}
"""What `peers` has found, for the chart."""


def implementations(backend):
    peers = {name: f"{backend}_{name.lower()}" for name in PEERS[backend]}
    return {"Postroad": "postroad_app", **peers, "bare loop": f"{backend}_bare"}


def _send_and_drain(backend, server, rounds):
    def trial(implementation):
        with fresh_url(server) as url:
            sent = measure(implementation, "send", url=url, count=BACKLOG)
            return sent | measure(implementation, "drain", url=url, count=BACKLOG)

    return interleaved(rounds, {n: partial(trial, c) for n, c in implementations(backend).items()})


def warm_up_kafka(server):
    """A new node is slow for its first rounds, which would handicap the library that runs first."""
    _send_and_drain("kafka", server, rounds=3)


def peers(backend, server, rounds):
    found = _send_and_drain(backend, server, rounds)
    for name, each in found.items():
        yield (
            "{0:<10} drains {drain:>7,.0f}/s in {mib:>3.0f} MiB,"
            " sends {bulk:>7,.0f}/s in bulk and {single:>5,.0f}/s singly"
        ).format(name, **each) + (f", {each['async']:,.0f}/s async" if "async" in each else "")
    for label, names in (("the best peer", PEERS[backend]), ("the bare loop", ["bare loop"])):
        best = {kind: max(found[n][kind] for n in names) for kind in ("drain", "bulk", "single")}
        best["async"] = best["single"]
        ratios = (f"{kind} {found['Postroad'][kind] / rate:.2f}x" for kind, rate in best.items())
        yield f"against {label}: {', '.join(ratios)}"
    for name, each in found.items():
        yield from _describe_costs(name, each)
    if backend == "kafka":
        with fresh_url(server) as url:
            settings = {"url": url, "count": BACKLOG // 10, "ack_each": True}
            measure("kafka_faststream", "fill", **settings)
            rate = measure("kafka_faststream", "drain", **settings)["drain"]
        yield f"FastStream drains {rate:,.0f}/s if it acks each message itself"
    drain_rates[backend] = {name: each["drain"] for name, each in found.items()}


def _describe_costs(name, figures):
    """How long one message takes, and how much CPU time it costs the library and the broker."""
    for kind in ("single", "async", "bulk", "drain"):
        if kind in figures:
            own, others = figures[f"{kind}_cpu"] * 1e6, figures[f"{kind}_other_cpu"] * 1e6
            yield (
                f"{name:<12} {kind:<6} {1e6 / figures[kind]:>5.0f} µs a message, with CPU times of"
                f" {own:>4.0f} µs in its process and {others:>4.0f} µs in all others"
            )


def latency(backend, server, rounds):
    trials = {n: partial(_time_idle_worker, server, c) for n, c in implementations(backend).items()}
    for name, each in interleaved(rounds, trials).items():
        yield "{0:<10} p50 {p50:.1f} ms, p99 {p99:.1f} ms".format(name, **each)


def stages(_, server, rounds):
    """The median time of each stage between a send and its handler, on an idle worker."""
    trial = partial(_time_idle_worker, server, "postroad_app", worker="postroad_stages")
    yield (
        "p50 {p50:.2f} ms: {claim_start:.2f} until the claim starts, {claim_end:.2f} for the"
        " claim, and {handler_start:.2f} until the handler starts"
    ).format(**interleaved(rounds, {"Postroad": trial})["Postroad"])


def _time_idle_worker(server, sender, worker=None):
    with fresh_url(server) as url:
        measure(sender, "fill", url=url, count=1)
        settings = {"url": url, "count": 220}
        with RunnerProcess(worker or sender, "drain", on_handled="latency", **settings) as running:
            running.result()
            measure(sender, "trickle", **settings)
            return running.result()


def features(backend, server, rounds):
    def trial(name, settings):
        with TemporaryDirectory() as folder:
            if backend in ("rabbitmq", "kafka") and name in ("once", "history on"):
                settings = settings | {"store": f"sqlite:///{folder}/store.db"}
            return fill_and_drain(server, 40_000, **settings)

    found = interleaved(rounds, {n: partial(trial, n, each) for n, each in FEATURES.items()})
    for name, each in found.items():
        yield f"{name:<12} {each['drain']:>7,.0f}/s, {each['drain'] / found['plain']['drain']:.0%}"
    for name, each in found.items():
        yield from _describe_costs(name, each)


def priorities(_, server, rounds, count=BACKLOG):
    """The drain rate of a task with `priority`, by the levels that have a backlog."""

    def trial(*levels):
        options = {"priority": "normal"} if levels else {}
        return partial(fill_and_drain, server, count, options=options, levels=levels)

    trials = {"plain": trial(), "all levels": trial("high", "normal", "low")}
    found = interleaved(rounds, trials | {"only low": trial("low")})
    for name, each in found.items():
        yield (
            f"{name:<12} {each['drain']:>7,.0f}/s, {each['drain'] / found['plain']['drain']:.0%},"
            f" with {each['drain_cpu'] * 1e6:.0f} µs of the worker's CPU time for each message"
        )


def isolation(backend, server, rounds):
    def trial(count, implementation="postroad_app", isolate=True, **settings):
        options = {"concurrency": 2, "isolate": isolate}
        settings |= {"sync": True, "options": options}
        return partial(drain_across_processes, server, implementation, count, **settings)

    trials = {
        "CPU-bound, on threads": trial(400, isolate=False, spin=1_000_000),
        "CPU-bound, isolated": trial(400, spin=1_000_000),
        "no-op, isolated": trial(10_000),
    }
    if backend in ("rabbitmq", "redis"):
        trials["no-op, Celery's prefork"] = trial(3_000, "celery_prefork")
    for name, each in interleaved(rounds, trials).items():
        yield f"{name:<23} {each['drain']:>8,.1f}/s"


def release(_, server, rounds, count=BACKLOG):
    """This checkout's plain rates, beside those of the first release."""

    def trial(env):
        with fresh_url(server) as url:
            settings = {"url": url, "count": count, "env": env}
            sent = measure("postroad_app", "send", **settings)
            return sent | measure("postroad_app", "drain", **settings)

    with TemporaryDirectory() as folder:
        source = unpack_release(RELEASE, Path(folder))
        versions = {RELEASE: {"PYTHONPATH": str(source)}, "checkout": {}}
        trials = {name: partial(trial, env) for name, env in versions.items()}
        old, new = interleaved(rounds, trials).values()
    for kind in ("drain", "bulk", "single"):
        ratio = new[kind] / old[kind]
        yield f"{kind:<6} {new[kind]:>7,.0f}/s against {old[kind]:>7,.0f}/s, {ratio:.0%}"
