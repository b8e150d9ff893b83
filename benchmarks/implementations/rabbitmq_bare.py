"""A bare pika loop on a quorum queue: prefetch 1,000, and acks and confirms in 500s."""

import json

import pika

from benchmarks.runner import PAD, URL, on_handled

BATCH = 500
PERSISTENT = pika.BasicProperties(delivery_mode=2)
QUORUM = {"x-queue-type": "quorum", "x-consumer-timeout": 600_000}

connection = pika.BlockingConnection(pika.URLParameters(URL))
channel, batched = connection.channel(), connection.channel()
channel.queue_declare("count", durable=True, arguments=QUORUM)
channel.confirm_delivery()
batched.tx_select()  # The blocking client cannot pipeline confirms, but a commit waits for them.


def send_singly(numbers, through=channel):
    for n in numbers:
        through.basic_publish("", "count", json.dumps({"n": n, "pad": PAD}), PERSISTENT)


def send_in_bulk(numbers):
    for start in range(0, len(numbers), BATCH):
        send_singly(numbers[start : start + BATCH], batched)
        batched.tx_commit()


def drain():
    def handle(channel, method, _, body):
        on_handled(json.loads(body)["n"])
        if method.delivery_tag % BATCH == 0:
            channel.basic_ack(method.delivery_tag, multiple=True)

    channel.basic_qos(prefetch_count=2 * BATCH)
    channel.basic_consume("count", handle)
    channel.start_consuming()
