"""The mixed load, with results, workflows, cancels, debounce, tenants, priorities and batches.

As a module it is the workers' app. As a script it is a sender, or with `read` a reader of results.
`feature_checker` describes what they add to the journal.
"""

import asyncio
import random
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from uuid import uuid4

from postroad import TaskFailed, current, event, results, sleep, wait_for
from postroad.core.errors import PostroadError
from tests.chaos import checker, feature_checker
from tests.chaos.load import BURST, OPTIONS, PLAN, app, place_order, send_burst, write
from tests.support import short_waits

ROUND_EVERY, KEYS = 0.7, 8
TENANTS = ["big"] * 7 + ["a", "b", "c"]
LEVELS = ["high", "normal", "low"]
TENANT_LIMIT = 2
LIMITED = {"tenant": "tenant", "tenant_concurrency": TENANT_LIMIT}
COUNTED = OPTIONS | LIMITED | {"lease": 6}
"""For the handlers whose calls the checker counts. On a busy machine, a worker can fail to renew
a 2 s lease on its tenant's slots, and the limit then no longer holds."""
TENANTS_HAVE_ORDER = PLAN["broker"].startswith(("sqlite", "postgres", "redis"))
HAS_TRANSACTIONS = not PLAN["broker"].startswith("redis")


def start(n, failures=None, tenant=None):
    """Record the start of a call, and return a value that no other call returns."""
    message, value = current(), uuid4().hex[:12]
    call = {"value": value, "id": message.id, "at": time.time()}
    if failures is not None:
        call |= {"attempt": message.attempt, "failures": failures}
    if tenant is not None:
        call |= {"tenant": tenant, "limit": TENANT_LIMIT}
    write(["start", n, call])
    return value


def finish(n, failures, value):
    if current().attempt <= failures:
        write(["failed", n, {"value": value}])
        raise ValueError("as planned")
    write(["done", n, {"value": value}])
    return value


async def act(n, failures, tenant=None):
    value = start(n, failures, tenant)
    await asyncio.sleep(n % 7 / 40)
    return finish(n, failures, value)


@event("page.viewed", key="key", partitions=4)
@dataclass
class Viewed:
    n: int
    failures: int
    key: str


@event("shop.changed", key="key", partitions=4)
@dataclass
class Changed:
    n: int
    failures: int
    tenant: str
    key: str


@event("order.approved")
@dataclass
class Approved:
    n: int


@app.task(keep_result=True, **OPTIONS)
async def report(n: int, failures: int) -> str:
    return await act(n, failures)


@app.task(keep_result=True, isolate=True, concurrency=1, **OPTIONS)
def render(n: int, failures: int) -> str:
    value = start(n)  # The death of its child process costs an attempt, so those are not checked.
    time.sleep(n % 7 / 40)
    return finish(n, failures, value)


@app.task(key="key", debounce=0.5, keep_result=True, **OPTIONS)
async def index(n: int, failures: int, key: str) -> str:
    value = await act(n, failures)
    write(["indexed", n, key])
    return value


@app.task(priority="normal", concurrency=2, **OPTIONS)
async def notify(n: int, failures: int) -> str:
    return await act(n, failures)


@app.task(priority="normal", keep_result=True, tenant_rate="20/s", **COUNTED)
async def deliver(n: int, failures: int, tenant: str) -> str:
    return await act(n, failures, f"deliver {tenant}")


@app.task(key="key" if TENANTS_HAVE_ORDER else None, **LIMITED, **OPTIONS)
async def sync(n: int, failures: int, tenant: str, key: str) -> None:
    await act(n, failures)


@app.on(Changed, ordered=TENANTS_HAVE_ORDER, **COUNTED)
async def export(changed: Changed):
    await act(changed.n, changed.failures, f"export {changed.tenant}")


@app.on(Viewed, batch_size=5, batch_wait=0.3, concurrency=2, **OPTIONS)
def record(views: list[Viewed]):
    values = [start(view.n, view.failures) for view in views]
    time.sleep(0.1)
    if any(current().attempt <= view.failures for view in views):
        raise ValueError("as planned")
    for view, value in zip(views, values, strict=True):
        finish(view.n, view.failures, value)


@app.workflow(lease=OPTIONS["lease"], attempts=100, min_backoff=0.05, max_backoff=1)
def fulfil(n: int, failures: int, steps: list[int]) -> str:
    """One step, a timer, a signal, and then two steps side by side."""
    start(n)
    first = report.enqueue(steps[0], failures).result()
    write(["status", steps[0], {"state": "done", "value": first}])
    sleep(0.2)
    wait_for(Approved)
    urgent = notify.using(priority="high").enqueue(steps[1], failures)
    rest = results([urgent, deliver.enqueue(steps[2], 0, "a")])
    for step, value in zip(steps[1:], rest, strict=True):
        write(["status", step, {"state": "done", "value": value}])
    return finish(n, 0, " ".join([first, *rest]))


KEEPING = {"report": report, "render": render, "index": index, "deliver": deliver, "fulfil": fulfil}


def note_status(n, status):
    write(["status", n, {"state": status.state, "value": status.result}])


class Sender:
    """Sends one round of every kind of message after another, and watches their results."""

    def __init__(self, number):
        self._random = random.Random(f"{PLAN['seed']} {number}")
        self._numbers = count(number * 1_000_000)
        self._keys = next(self._numbers)
        self._unended = {}
        self._plain_owed = 0

    def run(self):
        for round_number in count():
            try:
                self._send_plain()
                self._send_without_results()
                self._send_with_results(document=f"{self._keys}-{round_number // 2}")
                self._cancel_one()
                self._look_at_results()
            except PostroadError:
                self._keys = next(self._numbers)  # What failed may yet arrive, at any place.
            if HAS_TRANSACTIONS:
                with suppress(Exception):  # The table tells whether it was committed.
                    place_order(self._random, next(self._numbers))
            time.sleep(ROUND_EVERY)

    def _messages(self, how_many):
        """A number, a count of planned failures and a tenant for each."""
        for _ in range(how_many):
            failures = self._random.choice([0] * 18 + [1, 2])
            yield next(self._numbers), failures, self._random.choice(TENANTS)

    def _key(self, prefix):
        return f"{prefix}-{self._keys}-{self._random.randrange(KEYS)}"

    def _send_plain(self):
        """Send this round's share of the plain load, in whole bursts."""
        self._plain_owed += PLAN["plain_per_round"]
        while self._plain_owed > 0:
            self._plain_owed -= BURST
            send_burst(self._random, self._numbers, self._keys)

    def _send_without_results(self):
        accepted = []
        with app.batch():
            for n, failures, _ in self._messages(6):
                app.publish(Viewed(n, failures, key := self._key("page")))
                accepted.append(["accepted", n, key])
            for n, failures, _ in self._messages(4):
                level, delay = self._random.choice(LEVELS), self._random.choice([0, 0, 1])
                notify.using(priority=level, delay=delay).enqueue(n, failures)
                accepted.append(["accepted", n, None])
            for n, failures, tenant in self._messages(4):
                sync.enqueue(n, failures, tenant, key := self._key(f"sync-{tenant}"))
                accepted.append(["accepted", n, key if TENANTS_HAVE_ORDER else None])
            for n, failures, tenant in self._messages(4):
                app.publish(Changed(n, failures, tenant, key := self._key(f"shop-{tenant}")))
                accepted.append(["accepted", n, key if TENANTS_HAVE_ORDER else None])
        write(*accepted)

    def _send_with_results(self, document):
        for n, failures, _ in self._messages(2):
            self._keep(n, "report", report.enqueue(n, failures))
        for n, failures, _ in self._messages(1):
            self._keep(n, "render", render.enqueue(n, failures))
        for n, failures, _ in self._messages(2):
            self._keep(n, "index", index.enqueue(n, failures, document), debounced=document)
        for n, failures, tenant in self._messages(4):
            options = {"priority": self._random.choice(LEVELS), "delay": n % 5 // 4}
            self._keep(n, "deliver", deliver.using(**options).enqueue(n, failures, tenant))
        for n, failures, _ in self._messages(1):
            steps = [next(self._numbers) for _ in range(3)]
            receipt = fulfil.enqueue(n, failures, steps)
            receipt.signal(Approved(n))
            self._keep(n, "fulfil", receipt, steps=steps)

    def _keep(self, n, task, receipt, **details):
        write(["kept", n, {"task": task, "id": receipt.id} | details], ["accepted", n, None])
        if task != "index":  # A cancel could take away the last send of a debounced key.
            self._unended[n] = receipt

    def _cancel_one(self):
        n = self._random.choice(list(self._unended)[-8:])
        write(["cancelling", n, None])
        note_status(n, self._unended[n].cancel())

    def _look_at_results(self):
        for n in self._random.sample(list(self._unended), min(len(self._unended), 30)):
            if (status := self._unended[n].status()).state in feature_checker.ENDS:
                note_status(n, status)
                del self._unended[n]


def read_results(longest_quiet):
    """Record the status of every message that keeps one, once it has ended or work has stopped."""
    journal = Path(PLAN["journal"])
    receipts = {
        n: KEEPING[kept["task"]].receipt(kept["id"])
        for _, n, kept in checker.read(journal, only="kept")
    }
    for receipt in receipts.values():
        while time.time() < journal.stat().st_mtime + longest_quiet:
            with suppress(TimeoutError):
                with suppress(TaskFailed):
                    receipt.result(timeout=1)
                break
    for n, receipt in receipts.items():
        note_status(n, receipt.status())


def main():
    if sys.argv[1] == "read":
        read_results(float(sys.argv[2]))
    else:
        Sender(int(sys.argv[1])).run()


if __name__ == "__main__":
    main()
else:
    short_waits.shorten("FOLLOW_UP_TIMEOUT")
