"""A mixed load. As a module it is the workers' app, and as a script a sender.

Both append what they do to one journal, whose order is therefore the order of events.
"""

import asyncio
import json
import os
import random
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from postroad import App, current, event
from postroad.core.errors import PostroadError
from tests.support import ledger, short_waits

PLAN = json.loads(os.environ["CHAOS"])
OPTIONS = {"lease": 2, "attempts": 100, "min_backoff": 0.05, "max_backoff": 1, "partitions": 4}
AT_MOST_ONCE = PLAN["ack"] == "before"
BURST, SINGLES, BURST_EVERY, KEYS = PLAN["burst"], 4, 0.1, PLAN["burst"] * 2 // 5

app = App("chaos", broker=PLAN["broker"], store=PLAN["store"], send_timeout=5)
_journal = os.open(PLAN["journal"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def write(*entries):
    # A kill can cut a write short, so each entry has its own line break before it.
    os.write(_journal, "".join(f"\n{json.dumps(entry)}" for entry in entries).encode())


async def act(n, key, failures):
    write(["start", n, key])
    await asyncio.sleep(n % 7 / 200)
    if current().attempt <= failures:
        raise ValueError("as planned")
    write(["done", n, key])


@event("thing.moved", key="key", partitions=4)
@dataclass
class Moved:
    n: int
    key: str
    failures: int


@app.task(concurrency=BURST // 5, **{"ack": "before"} if AT_MOST_ONCE else OPTIONS)
async def work(n: int, failures: int):
    await act(n, None, failures)


@app.on(Moved, ordered=PLAN["ordered"], concurrency=BURST // 5, **OPTIONS)
async def follow(moved: Moved):
    await act(moved.n, moved.key, moved.failures)


@app.task(once=True, concurrency=2, **OPTIONS)
def pay(n: int):
    with ledger.connect(PLAN["database"]) as db, app.transaction(db):
        ledger.add(db, n, "payments")
        thank.enqueue(n)


@app.task(**OPTIONS)
def thank(n: int):
    write(["done", n, None])


def send_burst(rng, numbers, keys):
    """Most messages go in one batch. The others go singly, and so by direct sends."""
    with app.batch():
        accepted = [send_one(rng, next(numbers), keys) for _ in range(BURST - SINGLES)]
    write(*accepted)
    for _ in range(SINGLES):
        write(send_one(rng, next(numbers), keys))


def send_one(rng, n, keys):
    key, kind = None, rng.random()
    failures = rng.choice([0] * 48 + [1, 2]) * (kind < 0.5 or not AT_MOST_ONCE)
    if kind < 0.5:
        app.publish(Moved(n, key := f"{keys}-{rng.randrange(KEYS)}", failures))
    elif kind < 0.55:
        work.using(delay=rng.random() * 2).enqueue(n, failures)
    else:
        work.enqueue(n, failures)
    return ["accepted", n, key]


def place_order(rng, n):
    with ledger.connect(PLAN["database"]) as db, app.transaction(db):
        ledger.add(db, n, "orders")
        for _ in range(rng.choice([1, 1, 2])):
            pay.using(id=f"order-{n}").enqueue(n)
        if rng.random() < 0.1:
            raise LookupError("rolled back")


def send(sender):
    rng, numbers = random.Random(f"{PLAN['seed']} {sender}"), count(sender * 1_000_000)
    keys = next(numbers)
    while True:
        try:
            send_burst(rng, numbers, keys)
        except PostroadError:
            keys = next(numbers)  # What failed may yet arrive, at any place in its key's order.
        with suppress(Exception):  # The table tells whether it was committed.
            place_order(rng, next(numbers))
        time.sleep(BURST_EVERY)


if __name__ == "__main__":
    send(int(sys.argv[1]))
else:
    short_waits.shorten("LEADER_LEASE")
