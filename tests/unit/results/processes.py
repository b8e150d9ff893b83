"""Simulated processes, which run the real client, gates, call, finalizers and maintenance."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

from postroad.client.connections import BrokerConnection, Connections
from postroad.core.errors import PostroadError, WorkerKilled
from postroad.core.retry import after_failure
from postroad.core.urls import BrokerURL, ConnectionURLs
from postroad.worker.call import LocalCall
from postroad.worker.gates.once import OnceGate
from postroad.worker.job import Interruption, Job
from postroad.worker.local_queue import LocalQueue
from postroad.worker.maintenance.due_results import DueResults
from postroad.worker.results.gate import TrackingGate
from postroad.worker.results.parts import WorkerResults
from tests.unit.results.fake_servers import LEASE, Connection
from tests.unit.results.programs import app

current_process = ContextVar("current_process")

_URL = "sqlite:///never-opened.db"


class Process:
    def __init__(self, world):
        self.world = world
        self.connection = connection = Connection(
            world.random, world.faults, world.store, world.broker, self._lose_leases
        )
        features = SimpleNamespace(expiry=world.expiry, max_body_bytes=2**20)
        broker = SimpleNamespace(
            store=connection.store, send=connection.send, features=features, backpressure=None
        )
        fake = SimpleNamespace(
            url=BrokerURL(_URL), broker=broker, direct=None, start_pruning=lambda: None
        )
        with patch.object(BrokerConnection, "to", lambda url: fake):
            connections = Connections(ConnectionURLs(_URL, None, None))
        self.producer = app._registry.new_producer(connections, None)

    def _lose_leases(self):
        pass


class Worker(Process):
    def __init__(self, world):
        super().__init__(world)
        self.jobs = []
        self._queues = {
            name: LocalQueue(handler, handler.options, None, lambda delay: None)
            for name, handler in app._registry.handlers.items()
        }
        registry = SimpleNamespace(producer=lambda: self.producer)
        self._results = WorkerResults(registry, self._queues, self._interrupt)
        once = OnceGate(self.connection.store, self._interrupt)
        self._gates = [TrackingGate(world.expiry), once, self._results.gate]
        self._finalizers = [self._results.finalizer, once]
        self._due = DueResults(app._registry.name, self.producer.results, 0)
        self._loops = [*self._results.loops, once.loop]
        process = SimpleNamespace(
            stalls=SimpleNamespace(recent_starts=deque(), is_late=lambda *_: False)
        )
        self._context = SimpleNamespace(
            middleware=[], blobs=None, process=process, producer=registry.producer
        )

    @property
    def is_busy(self):
        is_working = self.jobs or self._results.is_following_up or self.connection.open_requests
        return bool(is_working) and not self.connection.is_dead

    async def check_due_records(self):
        with suppress(PostroadError):
            await self._due.step()

    def accept(self, delivery):
        job, queue = (
            Job(delivery, time.time(), float("inf"), self._finalize),
            self._queues[delivery.queue],
        )
        self.jobs.append(job)
        queue.gated.add(job)
        self._pass_gates(
            queue, [gate for gate in self._gates if gate.applies_to(queue, True)], [job]
        )

    def _pass_gates(self, queue, gates, jobs):
        if gates:
            gates[0].admit(queue, jobs, partial(self._pass_gates, queue, gates[1:]))
        else:
            queue.gated.difference_update(jobs)
            self.world.loop.blocking_calls += (partial(self._call, queue, job) for job in jobs)

    def _call(self, queue, job):
        world = self.world
        if self.connection.is_dead or job.outcome is not None:
            return
        if world.may_give_up(job):  # As after too many crashes.
            job.finish(after_failure(job.delivery, queue.options, WorkerKilled("It crashed.")))
            return
        current_process.set(self)
        world.checker.before_call(job)
        outcome = LocalCall(queue.handler, self._context).attempt(job)
        world.checker.after_call(job, self.connection.is_dead)
        duration = world.random.choice([0, 0, 0.01, 0.01, 0.6])
        world.loop.call_later(duration, self._end_call, job, outcome)

    def _end_call(self, job, outcome):
        if job.interruption and self.world.random.random() < 0.5:  # The handler has noticed.
            job.release()
        job.finish(outcome)

    def _finalize(self, job, index=0):
        if index < len(self._finalizers):
            self._finalizers[index].finalize(job, partial(self._finalize, index=index + 1))
        else:
            job.is_finalized = True
            self.world.start(self._settle(job))

    async def _settle(self, job):
        try:
            await self.connection.settle(job.outcome)
        except PostroadError:
            await asyncio.sleep(LEASE)
            self.world.broker.take_back(job.delivery)
        self.jobs.remove(job)

    def _interrupt(self, deliveries):
        for job in self.jobs:
            if job.delivery in deliveries:
                job.interrupt(Interruption.LOST, time.time())

    def _lose_leases(self):
        world = self.world
        delay = world.random.choice([0, LEASE] if self.connection.is_dead else [LEASE, 10 * LEASE])
        for job in self.jobs:
            world.loop.call_later(delay, world.broker.take_back, job.delivery)
            if self.connection.is_dead:
                job.message._cancelled = True  # This ends a call that waits for the store.
        if self.connection.is_dead:
            world.replace(self)
            for loop in self._loops:
                world.start(loop.stop())
