"""Sends the shop a burst of orders, and injects faults while its workers handle them."""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from postroad.admin import dead_letters
from postroad.admin.queues import QueueStatus, no_progress
from postroad.admin.send_json import MessageBuilder, send_all
from postroad.admin.snapshots import take_snapshot
from postroad.client.connections import Connections
from postroad.core.envelope import StoredLetter
from postroad.core.text import counted
from postroad.core.urls import ConnectionURLs
from postroad.demo import checks, fakes, shop
from postroad.demo.shop import AddressChanged, OrderCreated
from postroad.runtime import io_thread
from postroad.worker.loading import apps_in


def _order(n: int) -> OrderCreated:
    return OrderCreated(n, 500 + n * 37 % 9_000, f"{n} High Street", is_express=n % 5 == 0)


_ORDERS = [_order(n) for n in range(1, 801)]
_MOVES = [AddressChanged(42, fakes.SLOW_ADDRESS), AddressChanged(42, "3 Final Road")]
_BAD_ORDER = b'{"order_id": 666, "amount": "not-a-number", "address": "13 Nowhere"}'
_STALL_TIMEOUT = 30.0
"""After this many seconds without progress, the missing work counts as lost. On Kafka, a killed
worker stops the work until its group has rebalanced."""
_STARTUP_ALLOWANCE = 20.0
"""Extra seconds for the first progress. Declaring queues is slow on a hosted broker."""

Update = str | None
"""A line to print, or None when only the queue figures have changed."""


def _checkout_outcomes() -> dict[int, str | None]:
    express = (order.order_id for order in _ORDERS if order.is_express)
    return {n: shop.express_checkout.receipt(f"order-{n}").status().result for n in express}


class Scenario:
    """One run of the demo. Leaving its `with` block stops the workers and removes the queues."""

    def __init__(self, broker: str | None, folder: Path) -> None:
        os.environ[fakes.FOLDER_VARIABLE] = str(folder)
        os.environ["POSTROAD_STORE"] = store = f"sqlite:///{fakes.database_path()}"
        os.environ["POSTROAD_BROKER"] = broker or os.environ.get("POSTROAD_BROKER") or store
        os.environ.pop("POSTROAD_BLOBS", None)
        fakes.create_tables()
        self._connections = Connections(ConnectionURLs())
        self._connection = self._connections.connection
        self.url = self._connection.url
        self._services = {name: each for name, each in apps_in(shop).items() if each.handlers}
        self._queues = [h.spec for each in self._services.values() for h in each.handlers.values()]
        self._log = folder / "workers.log"
        self._started = self._progressed_at = time.monotonic()
        self._effects: list[fakes.Effect] = []
        self._dead_letters: list[StoredLetter] = []
        self._charges: list[tuple[int, int]] = []
        self._bad_id = ""
        self._workers: subprocess.Popen[bytes] | None = None
        self.stats: list[QueueStatus] = []

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def __enter__(self) -> "Scenario":
        self._remove_queues()  # A demo that was killed may have left them behind.
        return self

    def __exit__(self, *_: object) -> None:
        if self._workers is not None:
            self._workers.terminate()
            self._workers.wait()
        self._remove_queues()

    def run(self) -> Iterator[Update]:
        io_thread.run(self._connection.broker.declare(self._queues))
        yield from self._send_orders()
        self._workers = self._start_workers()
        yield from self._inject_faults()
        self._read_dead_letters()

    def run_forever(self) -> NoReturn:
        """Keep the dashboard busy: orders come in waves, and the mail server fails now and then."""
        order_id = len(_ORDERS)
        while True:
            order_id += 1
            fakes.set_mail_server(up=self.elapsed % 90 < 80)
            shop.place_order(_order(order_id))
            time.sleep(1 / (15 + 10 * math.sin(self.elapsed / 7)))

    def results(self) -> list[checks.CheckResult]:
        subscriptions = sum(bool(queue.events) for queue in self._queues)
        return [
            *self._effect_checks(),
            checks.check_checkouts(_checkout_outcomes(), fakes.rows("refunds")),
            checks.check_dead_letters(self._dead_letters, self._bad_id, subscriptions),
        ]

    def log_tail(self) -> str:
        return "\n".join(self._log.read_text(errors="replace").splitlines()[-20:])

    def _send_orders(self) -> Iterator[Update]:
        for order in _ORDERS:
            shop.place_order(order)
        yield f"{len(_ORDERS):,} orders arrive at once, each saved and published in a transaction."
        yield "Every fifth runs a workflow: charge, book a courier, or else refund."
        with suppress(LookupError):
            shop.place_order(OrderCreated(fakes.SOLD_OUT_ORDER, 999, "0 Empty Shelf"))
        yield "One more is sold out, and rolls back after it was published."
        with shop.storefront.batch():
            for order in _ORDERS[9::10]:
                shop.storefront.publish(order)
        yield "Every tenth order is published a second time."
        for move in _MOVES:
            shop.change_address(move)
        yield f"The customer of order {_MOVES[0].order_id} changes the address twice."
        self._publish_bad_order()
        yield 'Another producer sends an order with "amount": "not-a-number".'

    def _inject_faults(self) -> Iterator[Update]:
        self._progressed_at = time.monotonic() + _STARTUP_ALLOWANCE
        yield "Two worker processes start. Emails go out at 150 a second at most."
        if (yield from self._until(lambda: self._count("mail") >= 200)):
            fakes.set_mail_server(up=False)
            yield "The mail server goes down. Its breaker opens, and emails wait."
        if (yield from self._until(lambda: len(self._charges) >= len(_ORDERS) // 3)):
            victim = self._effects[-1].pid
            os.kill(victim, getattr(signal, "SIGKILL", signal.SIGTERM))
            unfinished = counted(list(_checkout_outcomes().values()).count(None), "workflow")
            yield f"Worker process {victim} is killed in mid-work, with {unfinished} unfinished."
        if (
            yield from self._until(
                lambda: len(self._charges) >= len(_ORDERS) * 3 // 4 and self._count("bounce") > 0
            )
        ):
            fakes.set_mail_server(up=True)
            yield "The mail server is back."
        if (yield from self._until(self._is_over)):
            for queue in self.stats:
                queue.breaker = None  # The killed process's last heartbeat has not expired yet.
            yield "Every queue is empty."

    def _until(self, condition: Callable[[], bool]) -> Generator[Update, None, bool]:
        """Yield updates until the condition holds. Return False if the work stalls first."""
        while time.monotonic() - self._progressed_at < _STALL_TIMEOUT:
            found = io_thread.run(take_snapshot(self._connections)).queues
            self.stats = [found[queue.name] for queue in self._queues]
            before = self._work_done()
            self._effects, self._charges = fakes.effects(), fakes.rows("charges")
            if self._work_done() > before:
                self._progressed_at = time.monotonic()
            yield None
            if condition():
                return True
            time.sleep(0.1)
        return False

    def _work_done(self) -> int:
        return len(self._charges) + len(self._effects) - self._count("bounce")

    def _count(self, kind: str) -> int:
        return sum(effect.kind == kind for effect in self._effects)

    def _is_over(self) -> bool:
        busy = any(queue.ready or queue.unacked or queue.delayed for queue in self.stats)
        if busy or not all(check.passed for check in self._effect_checks()):
            return False
        self._read_dead_letters()
        return all(check.passed for check in self.results())

    def _effect_checks(self) -> list[checks.CheckResult]:
        moved = _ORDERS[_MOVES[0].order_id - 1]
        return [
            *checks.check_effects(_ORDERS, self._effects),
            checks.check_charges(fakes.rows("orders"), self._charges),
            checks.check_address_order(moved, _MOVES, self._effects),
        ]

    def _publish_bad_order(self) -> None:
        # `app.publish` would reject this payload, so it is sent the way `postroad publish` does it.
        catalog = io_thread.run(self._connection.broker.inspector.catalog())
        message = MessageBuilder.for_event(catalog, "demo.order.created", None).compose(_BAD_ORDER)
        send_all(self._connections, [message], no_progress)
        self._bad_id = message.envelope.id

    def _read_dead_letters(self) -> None:
        self._dead_letters = []
        for queue in self._queues:
            io_thread.run(
                dead_letters.visit(
                    self._connection, queue, dead_letters.Selection(), self._dead_letters.extend
                )
            )

    def _start_workers(self) -> subprocess.Popen[bytes]:
        apps = [f"{shop.__name__}:{name}" for name in self._services]
        command = [sys.executable, "-P", "-m", "postroad", "worker", "--processes=2", "--grace=2s"]
        with self._log.open("wb") as log:
            return subprocess.Popen([*command, *apps], stdout=log, stderr=log)

    def _remove_queues(self) -> None:
        inspector = self._connection.broker.inspector
        existing = io_thread.run(inspector.catalog()).queues
        for queue in self._queues:
            if queue.name in existing:
                io_thread.run(inspector.remove(existing[queue.name]))
