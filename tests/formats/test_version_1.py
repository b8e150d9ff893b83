"""What version 1 stored. These samples are never changed or made again."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import msgspec
from pika import BasicProperties
from pika.spec import Basic

from postroad.backends.kafka import codec as kafka
from postroad.backends.rabbitmq import codec as rabbitmq
from postroad.backends.rabbitmq.channel import Incoming
from postroad.backends.redis import entries as redis
from postroad.backends.sqs import codec as sqs
from postroad.client.transaction import OutboxMessage
from tests.formats.shop import SAMPLE, Shop
from tests.support.inline import dead_letters, stats_of, work_until
from tests.support.processes import run_cli

HERE = Path(__file__).parent
WIRE = json.loads((HERE / "wire-1.json").read_bytes())
QUEUE = Shop("sqlite:///unused.db").charge._handler.spec


def test_a_sqlite_file_opens_whole(tmp_path):
    url = f"sqlite:///{shutil.copy(HERE / 'sqlite-1.db', tmp_path)}"
    shop = Shop(url)

    def ask(*args):
        return json.loads(run_cli(*args, "--json", "--broker", url).stdout)

    def is_idle():
        return not any(each.ready or each.unacked for each in stats_of(shop.app).values())

    assert len(ask("trace", "flow-1")[0]["messages"]) == 3
    assert ask("replay", "shop.order.created", "--since=earliest")["count"] == 3
    work_until(shop.app, is_idle)
    notes = [each for each in shop.seen if isinstance(each, str) and each != "done"]
    assert notes == ["first", "zweite ✓"] * 2
    # Order 1 has a dedup record, 4 was delayed until long ago, and 5 still is.
    assert [each for each in shop.seen if isinstance(each, int)] == [4]
    assert stats_of(shop.app)["shop.card.charge"].delayed == 1
    [letter] = dead_letters(shop.app)
    assert (letter.envelope.body, letter.error) == (b'{"order_id":-2}', "Reject: no such card")


def test_a_rabbitmq_message():
    message = Incoming(Basic.Deliver(), BasicProperties(**WIRE["rabbitmq"]), SAMPLE.body)
    delivery = rabbitmq.to_delivery(message, QUEUE)
    assert (delivery.envelope, delivery.attempt, delivery.crashes) == (SAMPLE, 2, 1)


def test_a_redis_entry():
    assert redis.to_envelope(WIRE["redis"].encode(), SAMPLE.body) == SAMPLE


def test_a_kafka_record():
    headers = [(name, value.encode()) for name, value in WIRE["kafka"].items()]
    key, body = SAMPLE.key.encode(), SAMPLE.body
    record = SimpleNamespace(
        topic=lambda: "t", headers=lambda: headers, key=lambda: key, value=lambda: body
    )
    arrival = kafka.from_record(record, QUEUE, {})
    assert (arrival.envelope, arrival.attempt) == (SAMPLE, 2)


def test_an_sqs_message():
    message = {"MessageId": "1", "Body": SAMPLE.body.decode(), "MessageAttributes": WIRE["sqs"]}
    assert sqs.from_message(message) == (SAMPLE, sqs.DeliveryState(attempt=2))


def test_an_outbox_entry():
    message = msgspec.json.decode(WIRE["outbox"], type=OutboxMessage).message()
    assert (message.destination, message.envelope) == (QUEUE, SAMPLE)
