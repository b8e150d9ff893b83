"""A bare confluent-kafka loop: `acks=all`, and commits and flushes in 500s."""

import json
from urllib.parse import urlsplit

from confluent_kafka import Consumer, Producer
from confluent_kafka.admin import AdminClient, NewTopic

from benchmarks.runner import PAD, URL, on_handled

BATCH = 500
PARTITIONS = 16
"""As many as a Postroad task has."""
SERVERS, TOPIC = urlsplit(URL).netloc, urlsplit(URL).path[1:]
CONFIG = {"bootstrap.servers": SERVERS, "socket.nagle.disable": True}


def create_topic():
    admin = AdminClient(CONFIG)
    if TOPIC not in admin.list_topics().topics:
        admin.create_topics([NewTopic(TOPIC, PARTITIONS)])[TOPIC].result()


create_topic()
producer = Producer(CONFIG | {"enable.idempotence": True, "acks": "all"})


def send_singly(numbers):
    send_in_bulk(numbers, batch=1)


def send_in_bulk(numbers, batch=BATCH):
    for count, n in enumerate(numbers, 1):
        producer.produce(TOPIC, json.dumps({"n": n, "pad": PAD}))
        if count % batch == 0:
            producer.flush()
    producer.flush()


def drain():
    offsets = {"enable.auto.commit": False, "auto.offset.reset": "earliest"}
    consumer = Consumer(CONFIG | offsets | {"group.id": TOPIC, "fetch.queue.backoff.ms": 20})
    consumer.subscribe([TOPIC])
    while True:
        # `consume` alone would wait for a full batch.
        for message in [consumer.poll(), *consumer.consume(BATCH - 1, 0)]:
            on_handled(json.loads(message.value())["n"])
        consumer.commit(asynchronous=False)
