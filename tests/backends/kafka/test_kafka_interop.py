"""Sharing topics with other Kafka clients, and with newer releases of Postroad."""

import json
import logging
from contextlib import closing
from datetime import datetime

import pytest
from confluent_kafka import Consumer, TopicPartition

from postroad import use_tid
from postroad.core.errors import ConfigError
from tests.support.inline import dead_letters, work_until
from tests.support.kafka_port import declare
from tests.support.scenario import Changed, Removed

pytestmark = pytest.mark.on("kafka")

JAVA_MURMUR2 = {
    "21": -973932308,
    "foobar": -790332482,
    "a-little-bit-long-string": -985981536,
    "a-little-bit-longer-string": -1486304829,
    "lkjh234lh9fiuh90y23oiuhsafujhadof229phr9h19h89h8": -58897971,
    "abc": 479470107,
}
"""The values that Apache Kafka's UtilsTest.testMurmur2 expects."""


def bare(**fields):
    return json.dumps(fields).encode()


def test_keys_go_where_javas_partitioner_puts_them(site, rig):
    rig.create_topic("thing", 61)
    for key in JAVA_MURMUR2:
        site.app.publish(Changed(1, key))
    assert {record.key().decode(): record.partition() for record in rig.read("thing")} == {
        key: (hashed & 0x7FFFFFFF) % 61 for key, hashed in JAVA_MURMUR2.items()
    }


def test_a_burst_without_keys_is_spread_over_the_partitions(site, rig):
    site.deploy(url=rig.url_with({}))
    site.work.enqueue(0)
    with site.app.batch():
        for n in range(200):
            site.work.enqueue(n)
    assert {record.partition() for record in rig.read("shop.work..queue")} == {0, 1, 2, 3}


def test_a_plain_consumer_reads_cloudevents(site, rig):
    with use_tid("flow"):
        receipt = site.app.publish(Changed(2, "k"))
    (record,) = rig.read("thing")
    headers = {name: value.decode() for name, value in record.headers()}
    published_at = float(headers.pop("postroad-published-at"))
    stamp = datetime.fromisoformat(headers.pop("ce_time"))
    assert stamp.tzinfo
    assert stamp.timestamp() == pytest.approx(published_at, abs=1e-3)
    headers.pop("traceparent", None)
    assert headers == {
        "ce_specversion": "1.0",
        "ce_id": receipt.id,
        "ce_source": "postroad",
        "ce_type": "thing.changed",
        "ce_correlationid": "flow",
        "content-type": "application/json",
        "postroad-version": "1",
    }
    assert (record.key(), json.loads(record.value())["n"]) == (b"k", 2)


def test_a_bare_body_is_handled_with_its_tid_and_keeps_its_id_through_retries(site, rig):
    declare(site)
    first, second = bare(n=1, tid="theirs", script=["fail:1"]), bare(n=2, script=["fail:1"])
    rig.produce("shop.work..queue", first, second)
    work_until(site.app, lambda: sorted(site.done()) == [1, 2])
    assert {(run.tid, run.name) for run in site.runs(n=1)} == {("theirs", "work")}
    assert len({(run.n, run.id, run.tid) for run in site.runs()}) == 2


def test_foreign_cloudevents_are_named_by_their_type_and_ordered_by_their_key(site, rig):
    site.deploy(groups={"a": {}})
    declare(site)
    records = [
        {
            "value": bare(n=n, script=["fail:1"] * (n % 5 == 0)),
            "key": [b"text", b"\x00\x00\x00\x00\x00\x00\x00\xff"][n % 2],
            "headers": {"ce_id": f"id-{n}", "ce_type": "thing.removed"},
        }
        for n in range(12)
    ]
    rig.produce("thing", *records)
    work_until(site.app, lambda: len(site.done()) == 12)
    site.assert_key_order()
    assert len({run.key for run in site.runs()}) == 2
    assert {(r.id, r.name) for r in site.runs()} == {
        (f"id-{n}", "thing.removed") for n in range(12)
    }


def test_malformed_records_are_dead_lettered_or_handled(site, rig):
    declare(site)
    ours = ["version", "published-at", "attempt", "due", "wake", "error"]
    names = [f"postroad-{name}" for name in ours] + ["ce_id", "ce_type", "ce_correlationid"]
    values = [None, b"", b"\xff\xfe", b"nan", b"-1", b"1e999", b"a\0b", b"x" * 40_000]
    odd = [
        {"value": bare(n=n, script=["fail:1"]), "headers": dict.fromkeys([*names, "own"], value)}
        for n, value in enumerate(values)
    ]
    rig.produce("shop.work..queue", {"key": b"tombstone"}, b"\xff not json", *odd)
    work_until(site.app, lambda: len(site.done()) == 8 and site.stats().dead == 2)
    assert {each.envelope.body for each in dead_letters(site.app)} == {b"", b"\xff not json"}


def test_events_that_a_subscription_does_not_take_are_skipped_and_committed(site, rig):
    seen = []
    site.app.on(Removed)(lambda event: seen.append(event))
    for event in (Changed(1, "k"), Removed(2, "k"), Changed(3, "k")):
        site.app.publish(event)
    work_until(site.app, lambda: site.stats("shop.thing.removed").ready == 0 and seen)
    assert seen == [Removed(2, "k")]
    partition_id = TopicPartition(rig.named("thing"), rig.read("thing")[0].partition())
    with closing(rig.plain(Consumer, **{"group.id": rig.named("shop.thing.removed")})) as theirs:
        assert theirs.committed([partition_id], 10)[0].offset == 3


def test_a_newer_record_is_refused_and_stays(site, rig, caplog):
    declare(site)
    rig.produce("shop.work..queue", {"value": bare(n=1), "headers": {"postroad-version": "2"}})
    with caplog.at_level(logging.WARNING):
        work_until(site.app, lambda: "has format version 2" in caplog.text)
    assert (site.runs(), site.stats().ready, site.stats().dead) == ([], 1, 0)


def test_a_newer_catalog_is_refused(site, rig):
    declare(site)
    newer = {"value": bare(version=2, declared="reshaped"), "partition": 0}
    rig.produce("postroad..catalog", {"value": b"not ours", "partition": 0}, newer)
    with pytest.raises(ConfigError, match=r"catalog .* version 2.*Upgrade Postroad"):
        site.work.enqueue(1)
    worker = site.worker(wait=False)
    assert worker.wait() != 0
    assert "Upgrade Postroad" in worker.log
