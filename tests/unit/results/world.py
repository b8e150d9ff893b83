"""One seeded history: workers, users and an operator, under faults, until all is quiet."""

import asyncio
import itertools
import json
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from random import Random
from unittest.mock import patch

from postroad.client.registry import Registry
from postroad.core.errors import PostroadError
from postroad.core.log import log
from postroad.core.results import upkeep
from postroad.core.results.record import record_name
from postroad.core.rng import rng
from postroad.runtime import loops
from tests.unit.results import programs
from tests.unit.results.checker import Checker, decode
from tests.unit.results.fake_servers import FakeBroker, FakeStore, Faults
from tests.unit.results.fake_time import FakeTimeLoop
from tests.unit.results.processes import Process, Worker, current_process
from tests.unit.results.programs import LONG_DELAY, Approved, Calls, app

_MAX_TURNS = 60_000


@dataclass
class Order:
    """What a user sends, one or more times under one id, and what happened to those sends."""

    task: object
    id: str
    arguments: tuple
    expected: list[str]
    """The result, or a task's result in a list."""
    sends: int = 1
    signals: int = 0
    sent_at: list[float] = field(default_factory=list)
    cancelled_at: float = 0
    has_failed_send: bool = False

    @property
    def name(self):
        return record_name(self.task._handler.spec.name, self.id)


class World:
    """If it `is_disturbed`, work is also cancelled, purged, discarded, given up and expired."""

    def __init__(self, seed, is_disturbed):
        self.random = random = Random(seed)
        rng.seed(seed)
        self.is_disturbed = is_disturbed
        self.loop = FakeTimeLoop()
        self.checker = Checker()
        self.faults = Faults(random)
        self.expiry = 2 * LONG_DELAY if is_disturbed and random.random() < 0.3 else None
        self.store = FakeStore(self.checker.on_write)
        self.broker = FakeBroker(random, self.faults, self._deliver)
        self.orders = [self._random_order(f"order-{at}") for at in range(random.randint(1, 3))]
        self.has_lost_messages = False
        self._workers = []
        self._tasks = []
        Calls.numbers, Calls.redriven = itertools.count(), set()

    @contextmanager
    def running(self):
        with (
            self.loop.installed(),
            patch.object(Registry, "producer_override", lambda _: current_process.get().producer),
            patch.multiple(log.logger, handlers=[self.checker], propagate=False),
            patch("postroad.worker.call.monotonic", self.loop.time),
        ):
            self._workers = [Worker(self), Worker(self)]
            self._operator = Process(self)
            self._operator.connection.can_die = False
            try:
                yield self
            finally:
                self._stop()
                rng.seed()

    def play(self):
        """Run the users and the operator, and then redrive whatever a redrive can mend."""
        for order in self.orders:
            self.start(self._as_user(order))
            if self.is_disturbed and self.random.random() < 0.6:
                self.start(self._cancel(order))
        operating = self.start(self._as_operator())
        self._run_until_quiet()
        operating.result()
        for _ in range(0 if self.is_disturbed else 30):
            letters = [each for each in self.broker.dead_letters if "flow" in each.queue]
            if letters:
                self.start(self._handle_letter(self.random.choice(letters), upkeep.redrive))
                self._run_until_quiet()

    def discard_dead_letters(self):
        while self.broker.dead_letters:
            self.start(self._handle_letter(self.broker.dead_letters[0], upkeep.discard))
            self._run_until_quiet()

    def record(self, name):
        return decode(self.store.get(name))

    def start(self, coroutine):
        self._tasks.append(task := self.loop.create_task(coroutine))
        return task

    def replace(self, worker):
        self._workers[self._workers.index(worker)] = Worker(self)

    def may_give_up(self, job):
        is_given_up = self.is_disturbed and self.faults.strikes()
        self.has_lost_messages |= is_given_up
        return is_given_up

    def _deliver(self, delivery):
        if self.expiry and self.faults.strikes(2):  # It waits until the broker drops it.
            self.broker.messages.remove(delivery.receipt)
            self.has_lost_messages = True
        else:
            self.random.choice(self._workers).accept(delivery)

    # Users.

    def _random_order(self, id):
        random = self.random
        sends, choice = random.choice([1, 1, 2, 3]), random.random()
        if choice < 0.2:
            kind = random.choice(["ok", "flaky"])
            return Order(programs.task, id, (kind, []), [kind], sends)
        if choice < 0.3:
            return Order(programs.once_task, id, ("ok", 1), ["ok"], sends)
        if choice < 0.4:
            program = programs.SHARED_PROGRAM
            arguments = (json.dumps(program),)
            return Order(programs.once_flow, id, arguments, programs.expected(program), sends)
        program = programs.random_program(random, has_signals=sends == 1)
        signals = program.count(["signal", None]) + random.randint(0, 1)
        arguments = json.dumps(program), []
        return Order(programs.flow, id, arguments, programs.expected(program), sends, signals)

    async def _as_user(self, order):
        for _ in range(order.sends):
            await self._pause()
            order.sent_at.append(time.time())
            send = partial(order.task.using(id=order.id).aenqueue, *order.arguments)
            while not await self._try_in_new_process(send):
                order.has_failed_send = True
        numbers = itertools.count()
        for _ in range(order.signals):
            await self._pause()
            signal = order.task.receipt(order.id).asignal
            while not await self._try_in_new_process(partial(signal, Approved(next(numbers)))):
                pass

    async def _cancel(self, order):
        await self._pause()
        await self._pause()
        # The most awkward moment is when a claim has lapsed, so it may wait a while for that.
        for _ in range(self.random.choice([0, 20])):
            record = self.record(order.name)
            if record and record.claim and not record.is_claimed(time.time()):
                break
            await asyncio.sleep(0.5)
        await self._try_in_new_process(order.task.receipt(order.id).acancel)
        order.cancelled_at = time.time()

    async def _try_in_new_process(self, action):
        """Returns whether the action returned, which it does not if the process dies."""
        process = Process(self)
        current_process.set(process)
        task = self.loop.create_task(action())
        while not task.done() and not process.connection.is_dead:
            await asyncio.wait([task], timeout=1)
        if task.done() and not isinstance(task.exception(), PostroadError | None):
            raise task.exception()
        return task.done() and task.exception() is None

    async def _pause(self):
        await asyncio.sleep(self.random.uniform(0, self.random.choice([0.05, 0.5, 5])))

    # The operator, who repeats a command until it succeeds.

    async def _as_operator(self):
        random = self.random
        for _ in range(random.randint(0, 10)):
            await self._pause()
            if self.is_disturbed and random.random() < 0.1:
                await self._purge(random.choice(list(app._registry.handlers)))
            elif self.broker.dead_letters:
                discards = self.is_disturbed and random.random() < 0.3
                transition = upkeep.discard if discards else upkeep.redrive
                await self._handle_letter(random.choice(self.broker.dead_letters), transition)

    async def _handle_letter(self, letter, transition):
        send = app._registry.handlers[letter.queue].send_of(letter.envelope, self.expiry)
        await self._update([send.name], partial(transition, send))
        self.broker.dead_letters.remove(letter)
        if transition is upkeep.redrive:
            Calls.redriven.add(send.id)
            self.broker.add(letter.queue, letter.envelope, is_redriven=True)

    async def _purge(self, queue):
        self.has_lost_messages = True
        running = [job.delivery.receipt for worker in self._workers for job in worker.jobs]
        for stored in self.broker.messages[:]:
            if stored.queue == queue and stored.delivery is None and stored not in running:
                self.broker.messages.remove(stored)
        names = self.store.names(queue, "", 1_000)
        await self._update(names, partial(upkeep.purge, time.time()))
        await self._update(names, upkeep.forget_purged)

    async def _update(self, names, transition):
        while True:
            with suppress(PostroadError):
                await self._operator.producer.results.update([(n, transition) for n in names])
                return

    # Time.

    def _run_until_quiet(self):
        main, turns = self.loop.create_task(self._until_quiet()), itertools.count()
        self.loop.run_until(
            lambda: main.done() or self.checker.violations or next(turns) > _MAX_TURNS
        )
        assert self.checker.violations == []
        assert main.done(), "It never comes to rest."
        main.result()

    async def _until_quiet(self):
        """Workers look for due records only when there are some, so idle hours take no time."""
        quiet_turns = 0
        while quiet_turns < 2:
            for task in self._tasks:
                if task.done():
                    task.result()
            self._tasks = [task for task in self._tasks if not task.done()]
            due = self.store.due(app._registry.name, 1)
            if due.names:
                self.start(self.random.choice(self._workers).check_due_records())
            is_busy = due.names or self.loop.has_work or any(w.is_busy for w in self._workers)
            next_at = min(filter(None, [due.next_at, *self.loop.timers()]), default=None)
            quiet_turns = 0 if is_busy or next_at else quiet_turns + 1
            await asyncio.sleep(0.3 if is_busy else max((next_at or 0) - time.time(), 0.3))

    def _stop(self):
        """End the tasks of all processes, so that none is left to the garbage collector."""
        self.faults.left = 0
        self.loop.blocking_calls.clear()
        for task in asyncio.all_tasks(self.loop):
            with suppress(RuntimeError):
                task.get_coro().close()
        loops._spawned.difference_update(asyncio.all_tasks(self.loop))
        self.loop.close()
