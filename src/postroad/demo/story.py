"""Sends the shop a burst of orders, and makes things go wrong while it works."""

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

from postroad.admin import dead_letters as dead
from postroad.admin.inject import Injector, send_all
from postroad.admin.observe import look
from postroad.admin.queues import QueueStatus
from postroad.client.connections import Connections
from postroad.core.envelope import DeadLetter
from postroad.core.urls import ConnectionURLs
from postroad.demo import shop, tally, world
from postroad.demo.shop import AddressChanged, OrderCreated
from postroad.runtime import io_thread
from postroad.worker.loading import apps_in


def _order(n: int) -> OrderCreated:
    return OrderCreated(n, 500 + n * 37 % 9_000, f"{n} High Street")


_ORDERS = [_order(n) for n in range(1, 801)]
_MOVES = [AddressChanged(42, world.AWKWARD_ADDRESS), AddressChanged(42, "3 Final Road")]
_BAD_ORDER = b'{"order_id": 666, "amount": "not-a-number", "address": "13 Nowhere"}'
_PATIENCE = 10.0
"""With no work done for this long, what is still missing is taken for lost."""
_START_UP = 20.0
"""More of it before the first work: declaring takes many round trips on a hosted broker."""

News = str | None
"""A line of the story, or None when only the figures have changed."""


class Story:
    def __init__(self, broker: str | None, folder: Path) -> None:
        os.environ[world.FOLDER_VARIABLE] = str(folder)
        os.environ["POSTROAD_STORE"] = store = f"sqlite:///{world.database_path()}"
        os.environ["POSTROAD_BROKER"] = broker or os.environ.get("POSTROAD_BROKER") or store
        os.environ.pop("POSTROAD_BLOBS", None)
        world.create_tables()
        self._connections = Connections(ConnectionURLs())
        self._connection = self._connections.connection
        self.url = self._connection.url
        self._services = {name: each for name, each in apps_in(shop).items() if each.handlers}
        self._queues = [h.spec for each in self._services.values() for h in each.handlers.values()]
        self._log = folder / "workers.log"
        self._started = self._progressed_at = time.monotonic()
        self._deeds: list[world.Deed] = []
        self._dead_letters: list[DeadLetter] = []
        self._charges: list[tuple[int, int]] = []
        self._bad_id = ""
        self._workers: subprocess.Popen[bytes] | None = None
        self.stats: list[QueueStatus] = []

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def __enter__(self) -> "Story":
        self._clear_away()  # After a demo that was killed.
        return self

    def __exit__(self, *_: object) -> None:
        if self._workers is not None:
            self._workers.terminate()
            self._workers.wait()
        self._clear_away()

    def play(self) -> Iterator[News]:
        io_thread.run(self._connection.broker.declare(self._queues))
        yield from self._burst()
        self._workers = self._start_workers()
        yield from self._plot()
        self._read_dead_letters()

    def carry_on(self) -> NoReturn:
        """An ordinary day, for the dashboard: orders come in waves, and the mail server wobbles."""
        order_id = len(_ORDERS)
        while True:
            order_id += 1
            world.set_mail_server(up=self.elapsed % 90 < 80)
            shop.place_order(_order(order_id))
            time.sleep(1 / (15 + 10 * math.sin(self.elapsed / 7)))

    def checks(self) -> list[tally.Check]:
        subscriptions = sum(bool(queue.events) for queue in self._queues)
        return [
            *self._checks_of_deeds(),
            tally.check_dead(self._dead_letters, self._bad_id, subscriptions),
        ]

    def log_tail(self) -> str:
        return "\n".join(self._log.read_text(errors="replace").splitlines()[-20:])

    def _burst(self) -> Iterator[News]:
        for order in _ORDERS:
            shop.place_order(order)
        yield f"{len(_ORDERS):,} orders arrive at once, each saved and published in a transaction."
        with suppress(LookupError):
            shop.place_order(OrderCreated(world.SOLD_OUT_ORDER, 999, "0 Empty Shelf"))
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

    def _plot(self) -> Iterator[News]:
        self._progressed_at = time.monotonic() + _START_UP
        yield "Two worker processes start. Emails go out at 150 a second at most."
        if (yield from self._until(lambda: self._count("mail") >= 200)):
            world.set_mail_server(up=False)
            yield "The mail server goes down. Its breaker opens, and emails wait."
        if (yield from self._until(lambda: len(self._charges) >= len(_ORDERS) // 3)):
            victim = self._deeds[-1].pid
            os.kill(victim, getattr(signal, "SIGKILL", signal.SIGTERM))
            yield f"Worker process {victim} is killed in mid-work, and is replaced."
        if (
            yield from self._until(
                lambda: len(self._charges) >= len(_ORDERS) * 3 // 4 and self._count("bounce") > 0
            )
        ):
            world.set_mail_server(up=True)
            yield "The mail server is back."
        if (yield from self._until(self._is_over)):
            for queue in self.stats:
                queue.breaker = None  # The last report of the killed process has yet to expire.
            yield "Every queue is empty."

    def _until(self, condition: Callable[[], bool]) -> Generator[News, None, bool]:
        while time.monotonic() - self._progressed_at < _PATIENCE:
            found = io_thread.run(look(self._connections)).queues
            self.stats = [found[queue.name] for queue in self._queues]
            before = self._work_done()
            self._deeds, self._charges = world.deeds(), world.rows("charges")
            if self._work_done() > before:
                self._progressed_at = time.monotonic()
            yield None
            if condition():
                return True
            time.sleep(0.1)
        return False

    def _work_done(self) -> int:
        return len(self._charges) + len(self._deeds) - self._count("bounce")

    def _count(self, kind: str) -> int:
        return sum(deed.kind == kind for deed in self._deeds)

    def _is_over(self) -> bool:
        busy = any(queue.ready or queue.unacked or queue.delayed for queue in self.stats)
        if busy or not all(check.passed for check in self._checks_of_deeds()):
            return False
        self._read_dead_letters()
        return all(check.passed for check in self.checks())

    def _checks_of_deeds(self) -> list[tally.Check]:
        moved = _ORDERS[_MOVES[0].order_id - 1]
        return [
            *tally.check_deeds(_ORDERS, self._deeds),
            tally.check_charges(world.rows("orders"), self._charges),
            tally.check_moves(moved, _MOVES, self._deeds),
        ]

    def _publish_bad_order(self) -> None:
        # As `postroad publish` would, since the library itself refuses to send this.
        catalog = io_thread.run(self._connection.broker.inspector.catalog())
        message = Injector.for_event(catalog, "demo.order.created", None).compose(_BAD_ORDER)
        send_all(self._connections, [message], lambda _: None)
        self._bad_id = message.envelope.id

    def _read_dead_letters(self) -> None:
        self._dead_letters = []
        for queue in self._queues:
            io_thread.run(
                dead.visit(self._connection, queue, dead.Selection(), self._dead_letters.extend)
            )

    def _start_workers(self) -> subprocess.Popen[bytes]:
        apps = [f"{shop.__name__}:{name}" for name in self._services]
        command = [sys.executable, "-P", "-m", "postroad", "worker", "--processes=2", "--grace=2s"]
        with self._log.open("wb") as log:
            return subprocess.Popen([*command, *apps], stdout=log, stderr=log)

    def _clear_away(self) -> None:
        inspector = self._connection.broker.inspector
        existing = io_thread.run(inspector.catalog()).queues
        for queue in self._queues:
            if queue.name in existing:
                io_thread.run(inspector.remove(existing[queue.name]))
