"""Rates, breakers, pauses and bounds: what holds a queue back at no cost in attempts."""

import asyncio
import threading
import time

import pytest

from postroad import QueueFull
from tests.support.scenario import Changed
from tests.support.waiting import TIMEOUT, until


@pytest.fixture
def site(site):
    site.use_store()
    return site


def test_three_workers_hold_one_rate_smoothly_and_slow_no_other_queue(site):
    site.deploy(rate="20/s", attempts=1, groups={"free": {}}, tasks={"rare": {"rate": "1/h"}})
    workers = site.worker("--processes", "3")
    until(lambda: len(workers.consumers) == 3)
    with site.app.batch():
        for n in range(5):
            site.tasks["rare"].enqueue(n)
        for n in range(160):
            site.work.enqueue(n)
        for n in range(200):
            site.app.publish(Changed(n, str(n)))
    site.wait_done(range(200), queue="shop.free")
    assert len(site.runs(queue="shop.rare")) <= 1
    site.wait_done(range(160), queue="shop.work")
    starts = [run.at for run in site.runs(queue="shop.work")]
    assert (len(starts) - 1) / (starts[-1] - starts[0]) <= 22
    # The busiest two seconds, since a machine under load cannot keep up in all of them.
    assert 36 <= max(sum(at <= other < at + 2 for other in starts) for at in starts) <= 48


def test_a_limited_queue_hoards_nothing_and_stops_at_once(site):
    site.deploy(rate="1/h")
    for n in range(30):
        site.work.enqueue(n)
    worker = site.worker("--grace", "10m")
    until(site.done)
    until(lambda: site.stats().ready >= 27)
    assert worker.stop() == 0
    until(lambda: site.stats().ready == 29)
    assert len(site.runs()) == 1


def test_a_breaker_opens_probes_and_closes(site, kind):
    site.deploy(kind=kind, breaker=[3, 1.5], concurrency=1, prefetch=50, attempts=None)
    with site.app.batch():
        for n in range(40):
            site.work.enqueue(n, script=["fail_until:fixed"])
    worker = site.worker()
    until(lambda: site.json("queues")[0]["breaker"] == "open")
    runs = site.wait_started(5)
    assert runs[3].at - runs[2].ended >= 1.5
    assert runs[4].at - runs[3].ended >= 1.5
    site.open("fixed")
    site.wait_done(range(40))
    assert sum(run.attempt - 1 for run in site.runs(ok=True)) == len(site.runs(ok=False))
    assert "The breaker of shop.work is open" in worker.log
    assert "The breaker of shop.work is closed again" in worker.log
    until(lambda: site.json("queues")[0]["breaker"] is None)


def test_rejected_and_invalid_messages_do_not_trip_a_breaker(site):
    site.deploy(breaker=[1, "1h"], concurrency=1)
    site.work.enqueue(1, script=["reject:no"])
    site.send_raw(b"garbage")
    site.work.enqueue(2)
    site.burst()
    assert site.done() == [2]


def test_a_pause_holds_across_the_fleet_and_its_restarts(site):
    site.deploy(attempts=1, concurrency=1, prefetch=5, groups={"other": {}})
    site.work.enqueue(0, script=["wait:go"])
    first = site.worker()
    site.wait_started()
    for n in range(1, 8):
        site.work.enqueue(n)
    assert site.cli("pause", "shop.work").returncode == 0
    until(lambda: "shop.work is paused" in first.log)
    site.open("go")
    site.worker()
    site.app.publish(Changed(99, "k"))
    site.wait_done([0, 99])
    until(lambda: site.stats().ready == 7)
    assert sorted(site.done()) == [0, 99]
    assert [queue["paused"] for queue in site.json("queues")] == [False, True]
    assert site.cli("resume", "shop.work").returncode == 0
    site.wait_done(range(8))


def test_a_full_queue_rejects_until_it_has_room(site):
    site.deploy(max_depth=5)
    for n in range(5):
        site.work.enqueue(n)
    with pytest.raises(QueueFull, match="has 5 messages waiting, and max_depth=5"):
        site.work.enqueue(5)
    with pytest.raises(QueueFull):
        asyncio.run(site.work.aenqueue(6))
    site.burst()

    def flood():
        with site.app.batch():
            for n in range(7, 1_000):
                site.work.enqueue(n)
                accepted.append(n)

    accepted = []
    with pytest.raises(QueueFull):
        flood()
    # SQS can hand messages to the long poll of the worker that has exited. Those are not waiting.
    assert 5 <= len(accepted) <= 5 + (site.stats().unacked or 0)
    site.burst()
    assert sorted(site.done()) == [0, 1, 2, 3, 4, *accepted]


def test_a_full_queue_blocks_until_it_has_room_or_the_timeout(site):
    site.deploy(max_depth=3, when_full="block", send_timeout=TIMEOUT)
    for n in range(3):
        site.work.enqueue(n)
    sending = threading.Thread(
        target=lambda work=site.work: [work.enqueue(n) for n in range(3, 20)]
    )
    sending.start()
    # A send that has not learnt the depth by its timeout raises `TimeoutError` instead.
    site.deploy(max_depth=3, when_full="block", send_timeout=4)
    started = time.monotonic()
    with pytest.raises(QueueFull):
        site.work.enqueue(99)
    assert time.monotonic() - started >= 3.99
    assert site.stats().ready == 3
    site.worker()
    sending.join()
    site.wait_done(range(20))
    assert 99 not in site.done()
