"""Celery on Redis, with its result backend: the solo pool, late acks and a prefetch of 64."""

import time

from celery import Celery, chain, chord

from benchmarks.runner import PAD, URL, on_handled

app = Celery("bench", broker=URL, backend=URL)
app.conf.update(
    task_acks_late=True, worker_prefetch_multiplier=64, worker_enable_remote_control=False
)


@app.task(name="count")
def count(n: int, pad: str) -> int:
    on_handled(n)
    return n


@app.task(name="increment")
def increment(n: int) -> int:
    return n + 1


@app.task(name="join")
def join(values: list[int]) -> int:
    return len(values)


def send_in_bulk(numbers):
    with app.producer_or_acquire() as producer:
        for n in numbers:
            count.apply_async((n, PAD), producer=producer)


def round_trip():
    assert increment.delay(1).get() == 2


def fan_out(steps):
    assert _stored(chord(increment.s(n) for n in range(steps))(join.s())) == steps


def chains(total, steps):
    assert [_stored(each) for each in [_chain(steps) for _ in range(total)]] == [steps] * total


def idle_chain(steps):
    assert _chain(steps).get() == steps


def _chain(steps):
    return chain(increment.s(0), *(increment.s() for _ in range(steps - 1))).delay()


def _stored(result):
    """Polls, since `get()` also follows every step before the last, which takes much longer."""
    while (meta := app.backend.get_task_meta(result.id))["status"] == "PENDING":
        time.sleep(0.005)
    return meta["result"]


def drain():
    quiet = ["--loglevel=ERROR", "--without-gossip", "--without-mingle", "--without-heartbeat"]
    app.worker_main(["worker", "--pool=solo", "--concurrency=1", *quiet])
