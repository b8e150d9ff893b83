"""What is stored in the broker, and what happens when others change it."""

import json
import time

import pytest

from postroad import QueueFull
from postroad.admin import dead_letters as dead
from postroad.backends.rabbitmq import layout
from postroad.core.envelope import Envelope, Outgoing
from postroad.core.errors import ConfigError
from postroad.core.specs import EventSpec, QueueSpec
from postroad.runtime import io_thread
from tests.support.direct import warm_up
from tests.support.rabbitmq_node import PASSWORD
from tests.support.scenario import Changed
from tests.support.waiting import until

pytestmark = pytest.mark.on("rabbitmq")

STALL_THE_HISTORY_COPY = """
from postroad.backends.rabbitmq.eventlog import RabbitMQEventLog

store, copied = RabbitMQEventLog._store, []

async def store_a_third(self, queue, copies):
    if len(copied) >= 1_000:
        await asyncio.sleep(3_600)
    copied.extend(copies)
    await store(self, queue, copies)

RabbitMQEventLog._store = store_a_third
"""


def broker_of(site):
    return site.app._registry.connection().broker.backend


def catalog_entries(site):
    async def read():
        stream = broker_of(site)._catalog._stream
        return [entry.body async for page in stream.read("first", exact=True) for entry in page]

    return io_thread.run(read())


def test_changing_partitions_or_key_order_is_refused_with_migration_steps(site):
    site.deploy(key="key")
    site.work.enqueue(1, key="k")
    worker = site.worker(partitions=8, wait=False)
    assert worker.wait() != 0
    assert "declared with partitions=8, but exists with partitions=4" in worker.log
    site.deploy()
    with pytest.raises(ConfigError, match=r"without key order, but .* under a new name"):
        site.work.enqueue(2)


def test_a_sender_adds_events_to_a_subscription_and_changes_nothing_else(site):
    broker, keyed, added = broker_of(site), EventSpec("one", "t", "key"), EventSpec("two", "t")
    io_thread.run(broker.declare([QueueSpec("a.b", (keyed,), ordered=True, partitions=2)]))
    unkeyed = EventSpec("one", "t")
    io_thread.run(broker.declare([QueueSpec("a.b", (unkeyed, added))], by_sender=True))
    envelope = Envelope("id", "one", "k", "tid", None, 0, b"{}")
    assert not io_thread.run(broker.send([Outgoing(e, envelope) for e in (unkeyed, added)]))
    catalog = io_thread.run(broker.inspector.catalog())
    assert catalog.queues["a.b"] == QueueSpec("a.b", (keyed, added), ordered=True, partitions=2)
    assert catalog.events["one"] == keyed
    partition = layout.partition("a.b", layout.partition_of(envelope, catalog.queues["a.b"]))
    assert io_thread.run(broker._connector.count_ready(partition)) == 2


def test_a_wrongly_declared_queue_fails_no_other_send_of_its_batch(site):
    site.work.enqueue(1)
    envelope = Envelope("id", "work", "k", "tid", None, 0, b'{"n": 2}')
    wrong, right = QueueSpec("shop.work", ordered=True), QueueSpec("shop.work")
    refused = io_thread.run(broker_of(site).send([Outgoing(q, envelope) for q in (wrong, right)]))
    assert (list(refused), site.stats().ready) == ([0], 2)


def test_a_newer_topology_is_refused(site, rig):
    site.work.enqueue(1)
    with rig.plain_pika() as channel:
        channel.basic_publish("", layout.CATALOG, b"not an entry")
        channel.basic_publish("", layout.CATALOG, json.dumps({"version": 2, "built": "new"}))
    refused = site.cli("queues")
    assert refused.returncode != 0
    assert "has format version 2" in refused.stderr


def test_the_catalog_does_not_grow_with_starts(site):
    site.deploy(key="key", groups={"a": {}})
    site.burst()
    entries = catalog_entries(site)
    site.burst()
    site.work.enqueue(1)
    site.app.publish(Changed(1))
    assert catalog_entries(site) == entries


def test_a_catalog_of_many_pages_is_read_to_its_end(site, rig):
    site.work.enqueue(1)
    with rig.plain_pika() as channel:
        for n in range(700):
            entry = {"version": 1, "event": {"name": f"e{n}", "topic": "t"}, "unknown": n}
            channel.basic_publish("", layout.CATALOG, json.dumps(entry))
    for _ in range(20):
        assert len(io_thread.run(broker_of(site).inspector.catalog()).events) == 700


def test_a_subscription_gains_events_and_a_changed_retention_is_explained(site, caplog):
    broker = broker_of(site)
    first, second = EventSpec("one", "topic"), EventSpec("two", "topic", retention=60)
    for event in (first, second):
        io_thread.run(broker.declare([QueueSpec("a.b", (event,))]))
    assert io_thread.run(broker.inspector.catalog()).queues["a.b"].events == (first, second)
    assert "give it a policy with max-age" in caplog.text


def test_a_send_redeclares_what_another_client_deleted(site, rig):
    site.work.enqueue(1)
    site.app.publish(Changed(1))
    with rig.plain_pika() as channel:
        channel.queue_delete("shop.work")
        site.work.enqueue(2)
        channel.exchange_delete("thing.changed")
        site.app.publish(Changed(3))
    site.deploy(groups={"a": {"start": "earliest", "ordered": False}})
    site.burst()
    assert sorted(site.done()) == [1, 2, 3]


def test_a_deleted_partition_or_dead_letter_queue_is_declared_again(site, rig):
    site.deploy(key="key", partitions=1)
    worker = site.worker()
    with rig.plain_pika() as channel:
        channel.queue_delete("shop.work:0")
        until(lambda: "The queue shop.work was deleted" in worker.log)
        site.work.enqueue(1, script=["wait:go", "reject:no"])
        site.wait_started()
        channel.queue_delete("shop.work:dead")
    site.open("go")
    assert [letter["payload"]["n"] for letter in until(site.dead)] == [1]


def test_a_start_restores_each_queue_and_binding_that_was_deleted_among_many(site, rig):
    queues = [QueueSpec(f"many.task{n}") for n in range(12)]
    io_thread.run(broker_of(site).declare(queues))
    with rig.plain_pika() as channel:
        channel.queue_delete("many.task3")
        channel.queue_delete("many.task7:dead")
        channel.queue_unbind(
            "many.task11", layout.DELAYS_END, layout.arrival_pattern("many.task11")
        )
        io_thread.run(broker_of(site).declare(queues))
        for queue in queues:  # Each of these raises if no queue takes its message.
            arrival = layout.delay_key(0, queue.name)
            channel.basic_publish(layout.DELAYS_END, arrival, b"{}", mandatory=True)
            channel.basic_publish("", layout.dead(queue.name), b"{}", mandatory=True)


def test_a_history_copy_that_is_killed_midway_is_done_again(site, rig):
    with site.app.batch():
        for n in range(3_000):
            site.app.publish(Changed(n, f"k{n % 10}"))
    late = {"kind": "async", "groups": {"late": {"start": "earliest"}}}
    victim = site.extended_worker(STALL_THE_HISTORY_COPY, **late)
    connector = broker_of(site)._connector
    until(lambda: io_thread.run(connector.count_ready(layout.history("shop.late", 0))))
    victim.kill()
    assert not victim.consumers
    site.app.publish(Changed(3_000, "k0"))
    site.worker(**late)
    site.wait_done(range(3_001))
    for k in range(10):
        assert list(dict.fromkeys(site.done(key=f"k{k}"))) == list(range(k, 3_001, 10))
    until(lambda: site.stats("shop.late") and not broker_of(site)._catalog.contents.histories)


def test_delays_for_a_deleted_queue_are_kept_and_hold_up_no_others(site, rig):
    site.deploy(groups={"a": {"ordered": False}})
    site.work.using(delay="1h").enqueue(0)
    rig.put_in_shortest_delay_tier("gone.queue", [b"{}"] * 40)
    rig.put_in_shortest_delay_tier("shop.work", [b'{"n": 1}'])
    site.worker()
    assert until(site.done) == [1]
    until(lambda: io_thread.run(broker_of(site)._connector.count_ready(layout.UNROUTED)) == 40)
    findings = io_thread.run(broker_of(site).inspector.check_health())
    assert "40 delayed messages found no queue." in [finding.finding for finding in findings]


def test_a_delay_that_ends_before_its_queue_is_up_is_kept(site, rig):
    """After a restart, the delay tiers can be running before the other queues are."""

    def evaluate(queue, expression):
        resource = f'rabbit_misc:r(<<"{rig.vhost}">>, queue, <<"{queue}">>)'
        found = f"{{ok, Queue}} = rabbit_amqqueue:lookup({resource})"
        return rig.node.control("eval", f"{found}, {expression}.").strip()

    site.deploy()
    site.work.using(delay="1h").enqueue(0)
    evaluate("shop.work", "ok = ra:stop_server(quorum_queues, amqqueue:get_pid(Queue))")
    rig.put_in_shortest_delay_tier("shop.work", [b'{"n": 1}'])
    in_transit = "rabbit_quorum_queue:info(Queue, [messages_dlx])"
    until(lambda: evaluate(layout.tier(0), in_transit) == "[{messages_dlx,1}]")
    evaluate("shop.work", "ok = ra:restart_server(quorum_queues, amqqueue:get_pid(Queue))")
    site.worker()
    site.wait_done([1])


def test_a_delay_longer_than_the_tiers_passes_through_them_again(site, monkeypatch):
    monkeypatch.setattr(layout, "LONGEST_DELAY", layout.TICK)
    site.worker()
    due = time.time() + 4
    site.work.using(delay=4).enqueue(1)
    assert site.wait_started()[0].at >= due


def test_purge_takes_this_queues_delays_and_leaves_the_others(site, rig):
    for delay in ("1h", "1h", "30d"):
        site.work.using(delay=delay).enqueue(1)
    site.work.enqueue(2)
    with rig.plain_pika() as channel:
        channel.basic_publish(layout.tier(14), layout.delay_key(2**14, "other.shop.work"), b"{}")
        assert site.json("purge", "shop.work", "--yes")["count"] == 4
        assert channel.queue_declare(layout.tier(14), passive=True).method.message_count == 1


def test_a_delay_that_a_purge_has_looked_at_still_ends(site):
    async def purge_another_queue():
        return sum([n async for n in broker_of(site).inspector.purge(QueueSpec("shop.other"))])

    site.work.using(delay="1h").enqueue(0)
    site.work.using(delay=2).enqueue(1)
    assert io_thread.run(purge_another_queue()) == 0
    site.worker()  # A burst can end while a slow broker moves the message between tiers.
    site.wait_done([1])
    assert [(run.n, run.redelivered) for run in site.runs()] == [(1, False)]


def test_dead_letters_that_are_discarded_in_bulk_stay_gone(site, rig):
    site.work.enqueue(1)
    connections, queue = site.app._registry.connections(), QueueSpec("shop.work")
    with rig.plain_pika() as channel:
        for _ in range(5):
            for _ in range(200):
                channel.basic_publish("", "shop.work:dead", b"{}")
            assert io_thread.run(dead.discard(connections, queue, dead.Selection(), int)) == 200
    assert site.dead() == []


def test_a_queue_at_the_limit_of_a_policy_is_full(site, rig):
    policy = {"pattern": r"^shop\.work$", "definition": {"max-length": 2}, "apply-to": "queues"}
    rig.node.api("PUT", f"policies/{rig.vhost}/bound", policy)
    accepted = []
    with pytest.raises(QueueFull, match="length limit of a policy"):
        accepted.extend(site.work.enqueue(n) for n in range(50))
    site.burst()
    assert len(site.done()) == len(accepted) >= 2


def test_a_direct_send_to_a_full_queue_is_refused(site, rig):
    before = warm_up(site)
    policy = {"pattern": r"^shop\.work$", "definition": {"max-length": 2}, "apply-to": "queues"}
    rig.node.api("PUT", f"policies/{rig.vhost}/bound", policy)
    accepted = []
    with pytest.raises(QueueFull, match="length limit of a policy"):
        until(lambda: accepted.append(site.work.enqueue(1)))
    site.burst()
    assert len(site.done()) == before + len(accepted)


def test_unacked_messages_are_counted_only_through_the_management_api(site, rig, monkeypatch):
    site.deploy(concurrency=2, prefetch=2)
    for n in range(5):
        site.work.enqueue(n, script=["wait:never"])
    site.worker()
    site.wait_started(2)
    assert "unknown" in site.cli("queues").stdout
    monkeypatch.setenv("POSTROAD_RABBITMQ_API", f"http://127.0.0.1:{rig.node.api_port}")
    until(lambda: [(each["ready"], each["unacked"]) for each in site.json("queues")] == [(3, 2)])

    for login in (f"nobody:{PASSWORD}", f"nobody:{PASSWORD}/x"):
        monkeypatch.setenv("POSTROAD_RABBITMQ_API", f"http://{login}@127.0.0.1:{rig.node.api_port}")
        done = site.cli("queues", "--json")
        assert json.loads(done.stdout)[0]["unacked"] is None
        assert "POSTROAD_RABBITMQ_API" in done.stderr
        assert PASSWORD not in done.stderr
