"""Working with other AMQP clients, and with queues and exchanges that they declared first."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pika
import pytest
from pika.spec import Basic

from postroad import use_tid
from postroad.backends.rabbitmq.channel import Incoming
from postroad.backends.rabbitmq.codec import to_envelope
from postroad.backends.rabbitmq.router import route
from postroad.core.envelope import Envelope
from postroad.core.errors import ConfigError
from postroad.core.specs import EventSpec, QueueSpec
from tests.support.scenario import Changed
from tests.support.waiting import until

pytestmark = pytest.mark.on("rabbitmq")


def bare(**fields):
    return json.dumps(fields).encode()


def test_a_bare_body_is_handled_with_its_tid_and_keeps_its_id_through_retries(site, rig):
    site.worker()
    with rig.plain_pika() as channel:
        channel.basic_publish("", "shop.work", bare(n=1, tid="theirs", script=["fail:1"]))
        channel.basic_publish("", "shop.work", bare(n=2, script=["fail:1"]))
    site.wait_done([1, 2])
    assert {(run.tid, run.name) for run in site.runs(n=1)} == {("theirs", "work")}
    assert len({(run.n, run.id, run.tid) for run in site.runs()}) == 2


def test_bare_bodies_are_ordered_by_their_key_field_and_logged(site, rig):
    site.deploy(key="key", groups={"a": {}})
    site.worker("--processes", "2")
    with rig.plain_pika() as channel:
        for n in range(30):
            body = bare(n=n, key=f"k{n % 3}", script=["fail:1"] * (n % 7 == 0))
            channel.basic_publish("", "shop.work", body)
            channel.basic_publish("thing.removed", "whatever", body)
        channel.basic_publish("", "shop.work", b"not json")
    for queue in ("shop.work", "shop.a"):
        site.wait_done(range(30), queue=queue)
        site.assert_key_order(queue=queue)
        assert {run.key for run in site.runs(queue=queue)} == {"k0", "k1", "k2"}
    assert {run.name for run in site.runs(queue="shop.a")} == {"thing.removed"}
    assert until(site.dead)[0]["payload"] is None
    assert site.json("replay", "shop.a", "--since", "earliest")["count"] == 30


def test_plain_pika_reads_our_tasks_and_events(site, rig):
    site.app.publish(Changed(0, "k"))
    with rig.plain_pika() as channel, use_tid("flow"):
        channel.queue_declare("theirs", durable=True)
        channel.queue_bind("theirs", "thing.changed")
        task, event = site.work.enqueue(1), site.app.publish(Changed(2, "k"))
        _, properties, body = channel.basic_get("shop.work")
        assert (json.loads(body), properties.message_id) == ({"n": 1}, task.id)
        assert (properties.type, properties.correlation_id) == ("work", "flow")
        assert (properties.content_type, properties.delivery_mode) == ("application/json", 2)
        _, properties, body = channel.basic_get("theirs")
        assert (json.loads(body)["n"], properties.message_id) == (2, event.id)
        assert (properties.type, properties.headers["postroad-key"]) == ("thing.changed", "k")


def test_a_jms_task_that_arrives_twice_runs_once_and_keeps_its_id_when_dead(site, rig):
    site.use_store()
    site.deploy(once=True)
    site.burst()
    with rig.plain_pika() as channel:
        for n in (1, 2, 2):
            properties = pika.BasicProperties(headers={"JMSMessageID": f"ID:{n}"})
            channel.basic_publish("", "shop.work", bare(n=n), properties)
        channel.basic_reject(channel.basic_get("shop.work")[0].delivery_tag, requeue=False)
    site.burst()
    assert [run.id for run in site.runs()] == ["ID:2"]
    assert [letter["id"] for letter in until(site.dead)] == ["ID:1"]


def decoded(**properties):
    message = Incoming(Basic.Deliver(exchange=""), pika.BasicProperties(**properties), b"{}")
    return to_envelope(message, QueueSpec("shop.a", (EventSpec("a.b", "a"), EventSpec("a.c", "a"))))


def test_a_message_of_ours_that_jms_forwards_is_a_new_one():
    ours = {"postroad-published-at": "5.5", "JMSType": "a.c"}
    envelope = decoded(headers=ours | {"JMSMessageID": "ID:1", "JMSTimestamp": 1_700_000_000_250})
    assert (envelope.id, envelope.name, envelope.published_at) == ("ID:1", "a.c", 1_700_000_000.25)


@pytest.mark.parametrize("timestamp", [1_700_000_000, 1_700_000_000_000])
def test_a_foreign_timestamp_is_in_seconds_or_milliseconds(timestamp):
    assert decoded(timestamp=timestamp).published_at == 1_700_000_000


def test_the_header_for_jms_does_not_change_the_envelope():
    sent = Envelope("id", "a.b", None, "tid", None, 5.5, b"{}")
    properties = route(sent, EventSpec("a.b", "a")).publication.properties
    assert properties.headers["JMSType"] == "a.b"
    assert decoded(**vars(properties)) == sent


@pytest.mark.parametrize("options", [{}, {"key": "key"}], ids=["plain", "keyed"])
def test_odd_headers_harm_nothing(site, rig, options, monkeypatch):
    monkeypatch.setattr(pika.data, "_MAX_FIELD_NESTING_DEPTH", 99)
    ours = ["published-at", "key", "parent-id", "attempt", "crashes", "redelivered", "due", "error"]
    names = [f"postroad-{name}" for name in ours] + ["x-delivery-count", "traceparent"]
    names += ["JMSMessageID", "JMSType", "JMSTimestamp"]
    nested = {}
    for _ in range(50):
        nested = {"deeper": nested}
    values = [None, -1, 2**62, "nan", "1e999", b"\xff", [1], Decimal("1.5"), datetime.now(UTC)]
    odd_headers = [dict.fromkeys(names, value) for value in values]
    odd_headers += [{"deep": nested}, {b"\xff": "name"}, {"huge": "x" * 125_000}]
    odd_headers = [
        {k: v for k, v in each.items() if k != "postroad-due" or v != 2**62} for each in odd_headers
    ]
    site.deploy(attempts=2, **options)
    worker = site.worker()
    with rig.plain_pika() as channel:
        for n, headers in enumerate(odd_headers):
            properties = pika.BasicProperties(
                headers=headers, message_id=b"\xff", type="\0", timestamp=2**40
            )
            body = bare(n=n, script=["fail:1", "reject:" + "é" * 9_000])
            channel.basic_publish("", "shop.work", body, properties)
    until(lambda: site.stats().dead == len(odd_headers))
    assert sorted(letter["payload"]["n"] for letter in site.dead()) == list(range(len(odd_headers)))
    assert "Consuming failed" not in worker.log


def test_what_the_broker_dead_letters_can_be_listed_and_redriven(site, rig):
    site.burst()
    with rig.plain_pika() as channel:
        channel.basic_publish("", "shop.work", bare(n=1), pika.BasicProperties(delivery_mode=2))
        channel.basic_reject(channel.basic_get("shop.work")[0].delivery_tag, requeue=False)
    (letter,) = until(site.dead)
    assert letter["error"] == "Dead-lettered by RabbitMQ: rejected"
    assert site.json("dead", "redrive", "shop.work", letter["id"])["count"] == 1
    site.burst()
    assert site.done() == [1]


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_queue_with_other_arguments_is_used_with_a_warning(site, rig, kind):
    # The retry creates the delay tiers, which can outlast the node's own consumer timeout.
    arguments = {"x-queue-type": kind, "x-consumer-timeout": 3_600_000}
    with rig.plain_pika() as channel:
        channel.queue_declare("shop.work", durable=True, arguments=arguments)
        channel.basic_publish("", "shop.work", bare(n=1, script=["fail:1"]))
    worker = site.worker()
    site.wait_done([1])
    assert worker.stop() == 0
    assert site.done() == [1]
    assert "shop.work already exists with other arguments" in worker.log
    assert "PRECONDITION_FAILED" not in worker.log


@pytest.mark.parametrize(
    ("theirs", "options"),
    [
        ({"auto_delete": True}, {}),
        ({"arguments": {"x-queue-type": "stream"}}, {}),
        ({}, {"key": "key"}),
    ],
    ids=["auto-delete", "stream", "keyed"],
)
def test_a_queue_that_cannot_keep_the_guarantees_is_refused(site, rig, theirs, options):
    with rig.plain_pika() as channel:
        channel.queue_declare("shop.work", durable=True, **theirs)
    site.deploy(**options)
    with pytest.raises(ConfigError, match=r"shop\.work already exists .* Empty and delete it"):
        site.work.enqueue(1)


def test_an_exchange_of_another_type_is_refused(site, rig):
    with rig.plain_pika() as channel:
        channel.exchange_declare("thing.changed", "direct", durable=True)
    with pytest.raises(ConfigError, match="is not a durable fanout exchange"):
        site.app.publish(Changed(1))
