"""A bare redis-py loop on a stream, in batches of 500."""

import json

import redis

from benchmarks.runner import PAD, URL, on_handled

BATCH = 500

client = redis.Redis.from_url(URL, protocol=2)
if not client.exists("count"):
    client.xgroup_create("count", "workers", "0", mkstream=True)


def send_singly(numbers, through=client):
    for n in numbers:
        through.xadd("count", {"body": json.dumps({"n": n, "pad": PAD})})


def send_in_bulk(numbers):
    for start in range(0, len(numbers), BATCH):
        pipeline = client.pipeline(transaction=False)
        send_singly(numbers[start : start + BATCH], pipeline)
        pipeline.execute()


def drain():
    while True:
        for _, entries in client.xreadgroup("workers", "one", {"count": ">"}, BATCH, block=1_000):
            for _, fields in entries:
                on_handled(json.loads(fields[b"body"])["n"])
            ids = [entry_id for entry_id, _ in entries]
            client.pipeline(False).xack("count", "workers", *ids).xdel("count", *ids).execute()
