"""A program that sends under gevent. test_gevent.py runs it as a script, and in gunicorn."""

# ruff: noqa: E402

import os

PATCH = os.environ.get("PATCH")
if PATCH == "first":
    from gevent import monkey

    monkey.patch_all()

import asyncio
import atexit
import sys
from dataclasses import dataclass

from postroad import App, event
from postroad.core.errors import SendTimeout
from tests.support import ledger

STORE = os.environ["POSTROAD_STORE"]
app = App("shop", send_timeout=float(os.environ.get("SEND_TIMEOUT", 60)))


@event("thing.changed")
@dataclass
class Changed:
    n: int


@app.task("work")
def work(n: int):
    os.write(1, b"<%d>" % n)


@app.on(Changed, group="audit")
def audit(changed):
    work(changed.n)


if os.environ.get("SEND_ON_IMPORT"):
    work.enqueue(0)

if PATCH == "last":
    from gevent import monkey

    monkey.patch_all()


def send_in_every_way():
    """Sends four tasks and one event, and adds a row to the ledger."""
    work.enqueue(1)
    app.publish(Changed(2))
    with app.batch():
        work.enqueue(3)
        work.enqueue(4)
    with ledger.connect(STORE) as db, app.transaction(db):
        ledger.add(db, 5)
        work.enqueue(5)
    assert asyncio._get_running_loop() is None  # Django's ORM checks this.


def wsgi(environ, start_response):
    if environ["PATH_INFO"] == "/send":
        send_in_every_way()
    start_response("200 OK", [])
    return [b"ok"]


def send_from_many_greenlets():
    import gevent

    gevent.joinall([gevent.spawn(send_in_every_way) for _ in range(10)], raise_error=True)
    asyncio.run(work.aenqueue(6))
    gevent.get_hub().threadpool.apply(work.enqueue, [7])
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
    atexit.register(work.enqueue, 8)


def count_turns_during_a_failing_send():
    import gevent

    def send():
        try:
            work.enqueue(1)
        except SendTimeout:
            print("timed out")

    sending, turns = gevent.spawn(send), 0
    while not sending.dead:
        gevent.sleep(0.01)
        assert asyncio._get_running_loop() is None
        turns += 1
    print("turns:", turns)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
