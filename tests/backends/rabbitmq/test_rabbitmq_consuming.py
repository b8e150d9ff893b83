"""Acks, prefetch, the consumer timeout, and partitions that move between workers."""

from itertools import count

import pytest

from postroad.core.outcomes import Ack
from postroad.ports.broker import ConsumerSpec, Credit
from postroad.runtime import io_thread
from tests.support.rabbitmq_node import CONSUMER_TIMEOUT
from tests.support.waiting import until

pytestmark = pytest.mark.on("rabbitmq")
unordered_and_keyed = pytest.mark.parametrize(
    "options", [{}, {"key": "key"}], ids=["plain", "keyed"]
)


class ManualConsumer:
    """A consumer of the scenario's task, driven by hand."""

    def __init__(self, site):
        async def open_consumer():
            return registry.connection().broker.consumer([ConsumerSpec(spec, 30, False)], self)

        registry = site.app._registry
        spec = registry.handlers["shop.work"].spec
        self._consumer = io_thread.run(open_consumer())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        io_thread.run(self._consumer.close())

    def wake(self):
        """The tests poll, so they need no wake-up."""

    def settle_and_fetch(self, acked=(), max_count=0, depth=100):
        credits = [Credit("shop.work", max_count, 2**26, depth)] if max_count else []
        return io_thread.run(self._consumer.settle_and_fetch(list(map(Ack, acked)), credits))


def test_an_ack_never_covers_an_earlier_message_that_still_runs(site):
    site.deploy(prefetch=50)
    with site.app.batch():
        for n in range(200):
            site.work.enqueue(n, script=["wait:go"] if n in (3, 120) else [])
    victim = site.worker()
    until(lambda: len(site.done()) == 198)
    victim.kill()
    site.open("go")
    site.worker()
    site.wait_done([3, 120])


def test_handlers_and_waits_longer_than_the_consumer_timeout_run_once(site):
    long = CONSUMER_TIMEOUT + 3
    site.deploy(key="key", groups={"plain": {"ordered": False}})
    worker = site.worker()
    site.work.enqueue(1, key="a", script=[f"sleep:{long}"])
    site.work.enqueue(2, key="b", script=[f"retry:{long}"])
    site.work.enqueue(3, key="c", script=[f"publish:sleep:{long} retry:1"])
    site.wait_done([1, 2, 3, 4])
    assert sorted(run.n for run in site.runs()) == [1, 2, 2, 3, 4, 4]
    assert "interrupted" not in worker.log


def test_the_consumer_timeout_of_an_adopted_queue_costs_a_repeat_and_no_message(site, rig):
    with rig.plain_pika() as channel:
        channel.queue_declare("shop.work", durable=True, arguments={"x-queue-type": "quorum"})
    site.work.enqueue(1, script=["wait:go"])
    worker = site.worker()
    site.wait_started(2)
    site.open("go")
    site.wait_done([1])
    assert "Consuming from shop.work was interrupted" in worker.log


@unordered_and_keyed
def test_a_consumer_that_stops_fetching_gives_back_what_it_prefetched(site, options):
    site.deploy(**options)
    with site.app.batch():
        for n in range(50):
            site.work.enqueue(n, key=f"k{n}")
    with ManualConsumer(site) as paused, ManualConsumer(site) as other:
        paused.settle_and_fetch(until(lambda: paused.settle_and_fetch(max_count=1)))
        until(lambda: site.stats().ready == 49)
        taken = []
        until(lambda: taken.extend(other.settle_and_fetch(max_count=50)) or len(taken) == 49)
        assert {(each.attempt, each.crashes, each.redelivered) for each in taken} == {(1, 0, False)}


@pytest.mark.parametrize("ack", ["before", "after"])
def test_a_worker_that_is_only_busy_sends_nothing_to_the_back_of_the_queue(site, ack):
    site.deploy(ack=ack, concurrency=1, prefetch=2)
    for n in range(8):
        site.work.enqueue(n, script=["sleep:2"] * (n == 0))
    site.burst()
    assert site.done() == list(range(8))


def test_prefetch_follows_the_credit_without_counting_crashes(site):
    with site.app.batch():
        for n in range(1_500):
            site.work.enqueue(n, key=f"k{n}")
    seen = []
    with ManualConsumer(site) as consumer:
        for depth in (16, 200, 16, 200):

            def holds_that_many(depth=depth):
                taken = consumer.settle_and_fetch(max_count=10, depth=depth)
                consumer.settle_and_fetch(taken)
                seen.extend(taken)
                return depth / 2 < 1_500 - len(seen) - site.stats().ready <= depth

            until(holds_that_many)
    assert not any(delivery.crashes or delivery.redelivered for delivery in seen)


def test_partitions_spread_over_workers_as_they_come_and_go(site):
    site.deploy(key="key", kind="async", partitions=32)
    numbers = count()

    def workers_of_a_round():
        sent = [next(numbers) for _ in range(100)]
        with site.app.batch():
            for n in sent:
                site.work.enqueue(n, key=f"k{n % 100}", script=["sleep:0.005"])
        site.wait_done(sent)
        return {run.pid for run in site.runs() if run.n >= sent[0]}

    first = site.worker()
    assert workers_of_a_round() == set(first.consumers)
    second = site.worker()
    until(lambda: workers_of_a_round() == {*first.consumers, *second.consumers})
    assert first.stop() == 0
    assert workers_of_a_round() == set(second.consumers)
    site.assert_key_order()
    assert len(site.runs()) == next(numbers)


def test_a_distant_retry_does_not_stall_a_partition_that_a_new_worker_waits_for(site, rig):
    site.deploy(key="key", partitions=1)
    site.work.enqueue(1, key="stuck", script=["retry:3600"])
    site.worker()
    until(lambda: site.runs(error="Retry"))
    with rig.plain_pika() as newcomer:
        taken = []
        newcomer.basic_consume(
            "shop.work:0", lambda *got: taken.append(got), arguments={"x-priority": 2**31 - 1}
        )
        site.work.enqueue(2, key="other")
        until(lambda: newcomer.connection.process_data_events() or len(taken) == 2)
    site.wait_done([2])
    assert len(site.runs(n=1)) == 1


def test_clean_stops_keep_a_keyed_retrys_attempt_and_delay_and_count_no_crash(site):
    site.deploy(key="key", min_backoff=2, max_backoff=2)
    site.work.enqueue(1, key="k", script=["fail:3"])
    site.work.enqueue(2, key="k")
    pids = []
    for attempt in (1, 2, 3):
        worker = site.worker()
        until(lambda attempt=attempt: site.runs(attempt=attempt, error="ValueError"))
        assert worker.stop() == 0
        pids += worker.consumers
    pids += site.burst().consumers
    runs = site.runs()
    assert [(run.n, run.attempt) for run in runs] == [(1, 1), (1, 2), (1, 3), (1, 4), (2, 1)]
    assert all(runs[n + 1].at - runs[n].ended >= 2 for n in range(3))
    assert {run.pid for run in runs} <= set(pids)


def test_lost_connections_count_no_crash_for_messages_that_only_wait(site, rig):
    site.deploy(key="key", attempts=None, min_backoff=0.5, max_backoff=0.5)
    site.work.enqueue(1, key="k", script=["fail_until:fixed"])
    site.work.enqueue(2, key="k")
    worker = site.worker(url=rig.proxied_url)
    for _ in range(3):
        site.wait_started(len(site.runs()) + 1)
        rig.proxy.cut()
    site.open("fixed")
    site.wait_done([1, 2])
    assert site.runs(n=2)[0].pid in worker.consumers


def test_a_burst_worker_exits_when_a_distant_retry_blocks_the_partition(site):
    site.deploy(key="key", partitions=1, prefetch=10)
    with site.app.batch():
        for n in range(40):
            site.work.enqueue(n, key="k", script=["retry:3600"])
    site.burst()
    assert [run.n for run in site.runs()] == [0]


def test_order_survives_a_killed_owner_with_a_smaller_prefetch_than_the_previous_one(site):
    """RabbitMQ requeues an owner's messages behind those that the previous owner requeued."""
    site.deploy(key="key", partitions=1)
    with site.app.batch():
        for n in range(100):
            site.work.enqueue(n, "k", script=["wait:go"] * (n == 0))
    for prefetch in (200, 1):
        worker = site.worker(key="key", partitions=1, prefetch=prefetch, concurrency=prefetch)
        site.wait_started(pid=worker.consumers[0])
        until(lambda: site.stats().ready < 100)
        worker.kill()
    site.open("go")
    site.burst()
    assert site.done() == list(range(100))
