"""A deployment that runs by an injected clock, so that ten minutes take a second.

The broker, the store, the retry policy, the metrics recorder and the heartbeat writer are the real
ones, on SQLite. Only the calls, and the limits on when they start, are simulated.
"""

import math
import random
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

from postroad import App, Snooze
from postroad.admin.doctor import examine
from postroad.admin.queues import set_paused
from postroad.admin.snapshots import take_snapshot
from postroad.core.envelope import Envelope, Outgoing
from postroad.core.outcomes import Ack
from postroad.core.priorities import LEVELS, PRIORITY
from postroad.core.retry import after_failure, snooze
from postroad.core.text import summarise
from postroad.ports.broker import Credit
from postroad.runtime import io_thread
from postroad.telemetry.heartbeats import STARTING, STOPPING, Heartbeat
from postroad.worker.job import Job
from postroad.worker.local_queue import LocalQueue
from postroad.worker.maintenance.heartbeat import HeartbeatWriter
from postroad.worker.metrics_recorder import MetricsRecorder

QUEUE = "shop.mail.send"
_ON_THE_CLOCK = (
    *(
        f"backends.sqlite.{name}"
        for name in ("broker", "consumer", "inspector", "sending", "store")
    ),
    "admin.snapshots",
    "core.retry",
    "worker.metrics_recorder",
)


class Simulation:
    """One queue with its senders and workers. Set the attributes to change what happens next."""

    def __init__(self, folder, monkeypatch, batch_size=None, **options):
        """With `batch_size`, workers gather a batch that is never complete."""
        self.now = 1_800_000_000.0
        self.random = random.Random(0)
        clock = SimpleNamespace(time=lambda: self.now, monotonic=lambda: self.now)
        for name in (*_ON_THE_CLOCK, "worker.maintenance.heartbeat"):
            monkeypatch.setattr(import_module(f"postroad.{name}"), "time", clock)
        monkeypatch.setattr("postroad.core.retry.rng", self.random)

        self._app = App("shop", broker=f"sqlite:///{folder}/postroad.db")

        @self._app.task("mail.send", **options)
        def send(to: str) -> None: ...

        self.handler = send._handler
        self.options = replace(self.handler.options, batch_size=batch_size)
        self.connections = self._app._registry.connections()
        self.broker = self.connections.connection.broker
        self._database = self.broker.backend._database
        io_thread.run(self._database.read("PRAGMA synchronous = OFF"))
        io_thread.run(self.broker.declare([self.handler.spec]))

        self.per_second = 0
        self.key = lambda n: None
        self.priority = lambda n: None
        self.seconds = lambda call: 0.05
        self.error = lambda call: None
        """These two are given a call's `n`, `attempt` and `worker`."""
        self.starts_per_second = math.inf
        self.cores_used = 0.1
        self.workers = []
        self.key_free_at, self.latest = {}, {}
        self.sent = self._started = 0
        self._owed = 0

    def send(self, count):
        io_thread.run(self._send(count))

    def start_worker(self, starting_for=0):
        self._started += 1
        self.workers.append(_Worker(self, f"host:{self._started}", self.now + starting_for))
        return self.workers[-1]

    def kill(self, worker):
        self.workers.remove(worker)
        worker.consumer._timer.cancel()
        self._database.watchers.discard(worker.wake)

    def restart_workers(self):
        """Stop each worker as SIGTERM does, with no grace, and start another."""
        for worker in list(self.workers):
            self.workers.remove(worker)
            io_thread.run(worker.sign_off())
            self.start_worker()

    def pause(self):
        io_thread.run(set_paused(self.connections, self.handler.spec, True))
        self.starts_per_second = 0

    def run(self, seconds):
        io_thread.run(self._run(seconds))

    def ask(self):
        """Watch for five seconds, as `postroad doctor` does, and return the findings."""
        snapshots = []
        for seconds in (0, 2, 3):
            self.run(seconds)
            snapshots.append(io_thread.run(take_snapshot(self.connections)))
        earlier, midway, later = snapshots
        return examine(self.connections, earlier, later, [], midway=midway)

    def close(self):
        for worker in self.workers:
            io_thread.run(worker.consumer.close())

    async def _send(self, count):
        numbers = range(self.sent, self.sent + count)
        self.sent += count
        envelopes = [
            Envelope(str(n), "mail.send", self.key(n), f"tid-{n}", None, self.now, b'{"to":"a"}')
            for n in numbers
        ]
        for n, envelope in zip(numbers, envelopes, strict=True):
            self.latest[envelope.key] = envelope.id
            if level := self.priority(n):
                envelope.headers = {PRIORITY: level}
        if envelopes:
            await self.broker.send([Outgoing(self.handler.spec, each) for each in envelopes])

    async def _run(self, seconds):
        for _ in range(seconds):
            count, self._owed = divmod(self._owed + self.per_second, 1)
            await self._send(int(count))
            self.now += 1
            for worker in list(self.workers):
                await worker.work_a_second()
            self.workers = self.workers[1:] + self.workers[:1]  # Each is the first in turn.


class _Worker:
    def __init__(self, simulation, process, ready_at):
        self._simulation, self.process = simulation, process
        self._started_at, self._ready_at = simulation.now, ready_at
        self._cpu_seconds = 0
        self._allowed_starts = 0
        self.is_stopping = False
        handler = simulation.handler
        self._queue = LocalQueue(handler, simulation.options, None, lambda seconds: None)
        self._metrics = MetricsRecorder({QUEUE: self._queue}, None)
        self._writer = HeartbeatWriter(simulation.connections.store, self._heartbeat)
        self.consumer = simulation.broker.consumer([self._queue.spec], self)
        self._ends = {}

    def wake(self): ...

    async def work_a_second(self):
        simulation = self._simulation
        self._cpu_seconds += simulation.cores_used
        if simulation.now >= self._ready_at:
            share = simulation.starts_per_second / len(simulation.workers)
            self._allowed_starts = min(self._allowed_starts + share, max(share, 1), 10_000)
            await (self._gather if simulation.options.batch_size else self._make_calls)(
                simulation.now
            )
            if self._queue.held:
                await self.consumer.extend(list(self._queue.held))
        await self._writer.step()
        if self.is_stopping and not self._queue.held:
            simulation.workers.remove(self)
            await self.sign_off()

    async def sign_off(self):
        jobs = self._queue.held.values()
        for job in jobs:
            job.release()
        await self.consumer.settle_and_fetch([job.outcome for job in jobs], [])
        await self.consumer.close()
        await self._writer.withdraw()

    async def _gather(self, now):
        room = self._queue.options.batch_size - len(self._queue.held)
        deliveries = await self.consumer.settle_and_fetch([], [Credit(QUEUE, room, 2**20, room)])
        jobs = [Job(each, now, math.inf, lambda job: None) for each in deliveries]
        self._queue.hold(jobs)
        self._queue.gated.update(jobs)

    async def _make_calls(self, now):
        """Fill each slot with calls, one after another, until the second is used up."""
        slots = self._queue.options.concurrency
        free_at = [now - 1] * (slots - len(self._ends))
        # Each empty answer may stand for only one level of priority.
        levels, empty_answers = len(LEVELS) if self._queue.options.priority else 1, 0
        while empty_answers < levels:
            ended = [self._end(job) for job, (at, _) in list(self._ends.items()) if at <= now]
            free_at = sorted(free_at + [job.ended_at for job in ended])[
                : max(slots - len(self._ends), 0)
            ]
            count = 0 if self.is_stopping else min(len(free_at), int(self._allowed_starts))
            credits = [Credit(QUEUE, count, 2**20, count)] * bool(count)
            deliveries = await self.consumer.settle_and_fetch([j.outcome for j in ended], credits)
            if ended:
                self._metrics.add(QUEUE, self._queue.drop(ended))
                self._metrics.catch_up()
            empty_answers = 0 if deliveries else empty_answers + 1
            self._allowed_starts -= len(deliveries)
            for delivery in deliveries:
                self._start(delivery, free_at.pop(0) if free_at else now)

    def _start(self, delivery, at):
        if (key := delivery.envelope.key) and self._queue.spec.spec.ordered:
            at = max(at, self._simulation.key_free_at.get(key, at))
        job = Job(delivery, at, math.inf, lambda job: None)
        self._queue.hold([job])
        if self._is_debounced(job):
            self._ends[job] = at, None
            return
        job.started_at = at
        call = SimpleNamespace(n=int(delivery.envelope.id), attempt=delivery.attempt, worker=self)
        self._ends[job] = at + self._simulation.seconds(call), self._simulation.error(call)

    def _is_debounced(self, job):
        """Drop or snooze the job, unless it is the latest of a key that has been quiet."""
        simulation, options, envelope = self._simulation, self._queue.options, job.delivery.envelope
        if options.debounce is None:
            return False
        if envelope.id != simulation.latest[envelope.key]:
            job.drop("replaced")
        elif (wait := envelope.published_at + options.debounce - simulation.now) > 0:
            job.finish(snooze(job.delivery, options, wait))
        return job.outcome is not None

    def _end(self, job):
        job.ended_at, error = self._ends.pop(job)
        if job.outcome is not None:
            return job
        job.duration = job.ended_at - job.started_at
        self._simulation.key_free_at[job.delivery.envelope.key] = job.ended_at
        if error is None:
            job.finish(Ack(job.delivery))
        elif isinstance(error, Snooze):
            job.finish(snooze(job.delivery, self._queue.options, error._retry_after))
        else:
            job.error_summary = summarise(error)
            job.finish(after_failure(job.delivery, self._queue.options, error))
        return job

    def _heartbeat(self):
        now = self._simulation.now
        trouble = STARTING if now < self._ready_at else STOPPING if self.is_stopping else None
        queues = {QUEUE: self._metrics.heartbeat(self._queue)}
        heartbeat = Heartbeat("shop", self.process, self._started_at, now, trouble, queues, [])
        heartbeat.cpu_seconds = self._cpu_seconds
        return heartbeat
