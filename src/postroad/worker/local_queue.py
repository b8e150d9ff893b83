"""The jobs that a worker holds of one queue, and how many more it wants."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from postroad.core.breaker import CircuitBreaker
from postroad.core.envelope import Delivery
from postroad.core.handler import Handler
from postroad.core.options import Options
from postroad.core.outcomes import RetryLater
from postroad.core.prefetch import MAX_PREFETCH, RATE_HORIZON, prefetch_depth
from postroad.ports.broker import ConsumerSpec, Credit
from postroad.worker.job import BatchJob, Job
from postroad.worker.process.limits import ProcessLimits
from postroad.worker.ready_by_priority import ReadyByPriority

_SMOOTHING = 0.05
"""The weight of the latest call in the moving average of a handler's duration."""


class LocalQueue:
    """One queue's jobs and state inside a worker.

    A job is in `held` from its delivery to its settlement. Before it starts, it is also in `gated`
    while it passes the gates, and then in `ready` while it waits for a slot.

    The object belongs to the I/O thread, except that handler threads take from `ready` and set
    `running`.
    """

    def __init__(
        self,
        handler: Handler,
        options: Options,
        limits: ProcessLimits | None,
        fetch_in: Callable[[float], None],
    ) -> None:
        self.name = handler.spec.name
        self.handler = handler
        self.options = options
        self.limits = limits
        tenant_of = handler.tenant_of if options.tenant else None
        self.spec = ConsumerSpec(handler.spec, options.lease, options.ack == "before", tenant_of)
        self.skipped_tenants = frozenset[str]()
        self.per_tenant: int | None = None
        """`TenantLimitGate` sets this and `skipped_tenants`, which go into the queue's `Credit`."""
        self.limited_tenants: set[str] = set()
        """The tenants whose messages wait for `tenant_concurrency` or `tenant_rate`."""
        self.held: dict[Delivery, Job] = {}
        self.held_bytes = 0
        self.gated: set[Job] = set()
        self.ready: deque[Job] | ReadyByPriority = (
            ReadyByPriority(options.priority) if options.priority else deque()
        )
        self.batches: set[BatchJob] = set()
        """Each stands for its members in `gated` and `ready`, but not in `held`."""
        self.running = 0
        self.is_paused = False
        self.is_fetching = True
        self.is_starting = True
        """Whether jobs may still start. A stop turns this off."""
        breaker = options.breaker
        self.breaker = CircuitBreaker(self.name, breaker, on_open=fetch_in) if breaker else None
        self.fetch_in = fetch_in
        """Has the worker ask the broker for more after this many seconds."""
        self._extra_depth = 0
        """While gates drop or snooze the jobs, more are fetched than the handler could run."""
        self._blocked = Counter[object]()
        self.handler_time: float | None = None
        """The average duration of a call, once one has ended."""
        self._last_call_ended_at = -math.inf

    def stop(self) -> None:
        # Messages that were acked on receipt cannot go back, so they may still start.
        self.is_fetching, self.is_starting = False, self.spec.ack_first

    @property
    def is_closed(self) -> bool:
        """Whether jobs that have not started should go back to the broker."""
        return (
            self.is_paused
            or not self.is_starting
            or (self.breaker is not None and self.breaker.state == "open")
            or (self.limits is not None and self.limits.is_waiting_for_successor)
        )

    def hold(self, jobs: list[Job]) -> None:
        self.held |= {job.delivery: job for job in jobs}
        self.held_bytes += sum([len(job.delivery.envelope.body) for job in jobs])

    def drop(self, jobs: list[Job]) -> list[Job]:
        """Stop holding these jobs. Returns each once, though two threads may have finished it."""
        dropped = [job for job in jobs if self.held.pop(job.delivery, None)]
        if self.gated:
            self.gated.difference_update(dropped)
        self.held_bytes -= sum([len(job.delivery.envelope.body) for job in dropped])
        average, passed_over = self.handler_time, 0
        for job in dropped:
            if (duration := job.duration) is not None:
                self._last_call_ended_at = job.ended_at
                average = (
                    duration if average is None else average + (duration - average) * _SMOOTHING
                )
            elif job.dropped_as or (type(job.outcome) is RetryLater and job.outcome.is_snooze):
                passed_over += 1
        self.handler_time = average
        self._extra_depth = passed_over and max(2 * passed_over, self._extra_depth)
        return dropped

    def set_blocked(self, gate: object, count: int) -> None:
        """Note that a gate may hold `count` jobs for long, so that as many others are fetched."""
        if self._blocked[gate] != count:
            self._blocked[gate] = count
            self.fetch_in(0)

    def credit(self, max_count: int, spare_bytes: int) -> Credit | None:
        """How much to ask the broker for now."""
        depth = self._depth()
        count = min(depth - len(self.held), max_count)
        room = min(self.options.prefetch_bytes - self.held_bytes, spare_bytes)
        if count <= 0:
            return None
        if room <= 0:
            # Even if other queues fill the process's memory, this one may hold one message.
            if self.held:
                return None
            count = room = 1
        return Credit(self.name, count, room, depth, self.skipped_tenants, self.per_tenant)

    def calls(self) -> Iterable[Job]:
        """The held jobs, with each batch in place of its members."""
        if not self.batches:
            return self.held.values()
        return [*self.batches, *(job for job in self.held.values() if not job.batch_size)]

    def running_jobs(self, now: float) -> list[Job]:
        return [job for job in self.calls() if job.started_at <= now and job.outcome is None]

    def has_free_slot(self) -> bool:
        """Whether a slot is free, and no job is still waiting for a slot, a thread or a child."""
        return self.running < self.options.concurrency and not any(
            job.started_at == math.inf and job.outcome is None and job not in self.gated
            for job in self.calls()
        )

    def next_job(self) -> Job | None:
        try:
            return self.ready.popleft()
        except IndexError:
            return None

    def withdraw(self, job: Job) -> bool:
        """Keep a job from starting. Returns False if a slot has taken it already."""
        if job not in self.gated:
            try:
                self.ready.remove(job)
            except ValueError:
                return False
        return True

    def time_without_progress(self, running: list[Job], now: float) -> float:
        """For how long these calls have run while no other call has started or ended.

        The age of the running calls alone would mislead. If a few are slow and many are quick, a
        look at one moment mostly finds the slow ones.
        """
        return now - max(self._last_call_ended_at, *(job.started_at for job in running))

    def note_slow_calls(self, seconds: float) -> None:
        """Raise `handler_time` to `seconds`, because every running call has taken that long."""
        self.handler_time = max(seconds, self.handler_time or 0)

    def take_surplus(self, handler_time: float) -> Iterator[Job]:
        """Remove and yield the ready jobs that are too many, now that calls take `handler_time`."""
        self.note_slow_calls(handler_time)
        with suppress(IndexError):
            while len(self.ready) > prefetch_depth(self.options, self.handler_time):
                yield self.ready.pop()

    def _depth(self) -> int:
        """How many jobs this queue should hold now."""
        if not self.is_fetching or self.is_closed:
            return 0
        if self.breaker and self.breaker.state == "probing":
            return 1
        depth = prefetch_depth(self.options, self.handler_time)
        if (rate := self.options.rate) and not self.options.batch_size:
            depth = min(depth, len(self.held) - len(self.gated) + math.ceil(rate * RATE_HORIZON))
        return depth + min(self._blocked.total() + self._extra_depth, MAX_PREFETCH)
