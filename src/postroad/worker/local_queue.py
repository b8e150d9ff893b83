"""What a worker holds of one queue, and how much more it wants."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from postroad.core.breaker import CircuitBreaker
from postroad.core.envelope import Delivery
from postroad.core.handler import Handler
from postroad.core.retry import MAX_PREFETCH, RATE_HORIZON, prefetch_depth
from postroad.ports.broker import ConsumerSpec, Credit
from postroad.worker.job import Job

_SMOOTHING = 0.05


class LocalQueue:
    """Belongs to the I/O thread, except that runners take from `waiting` and count `running`."""

    def __init__(self, handler: Handler, wake_in: Callable[[float], None]) -> None:
        self.handler = handler
        self.options = handler.options
        self.source = ConsumerSpec(handler.spec, self.options.lease, self.options.ack == "before")
        self.held: dict[Delivery, Job] = {}
        self.bytes = 0
        self.waiting: deque[Job] = deque()
        self.gated: set[Job] = set()
        """Jobs that wait for the store's word before they may start."""
        self.duplicates = 0
        """How many of those wait for a twin that is running somewhere."""
        self.running = 0
        self.paused = False
        breaker = self.options.breaker
        self.circuit = (
            CircuitBreaker(handler.spec.name, breaker, on_open=wake_in) if breaker else None
        )
        self.taking = True
        self.starting = True
        self._handler_time: float | None = None

    def stop(self, *, keep_starting: bool) -> None:
        self.taking, self.starting = False, keep_starting

    def hold(self, job: Job) -> None:
        self.held[job.delivery] = job
        self.bytes += len(job.delivery.envelope.body)

    def drop(self, job: Job) -> None:
        del self.held[job.delivery]
        self.gated.discard(job)
        self.bytes -= len(job.delivery.envelope.body)
        if job.duration is not None:
            known = job.duration if self._handler_time is None else self._handler_time
            self._handler_time = known + (job.duration - known) * _SMOOTHING

    def demand(self, most: int, spare_bytes: int) -> Credit | None:
        depth = self._depth()
        count = min(depth - len(self.held), most)
        room = min(self.options.prefetch_bytes - self.bytes, spare_bytes)
        if count <= 0:
            return None
        if room <= 0:
            # Other queues may fill the process, but they cannot shut this one out.
            return None if self.held else Credit(self.source.spec.name, 1, 1, depth)
        return Credit(self.source.spec.name, count, room, depth)

    def _depth(self) -> int:
        if not self.taking or self.is_shut:
            return 0
        if self.circuit and self.circuit.state == "probing":
            return 1
        depth = prefetch_depth(self.options, self._handler_time)
        if rate := self.options.rate:
            depth = min(depth, len(self.held) - len(self.gated) + math.ceil(rate * RATE_HORIZON))
        # Waiting duplicates must not crowd out other work.
        return depth + min(self.duplicates, MAX_PREFETCH)

    @property
    def is_shut(self) -> bool:
        """Whether jobs that have not started should go back."""
        is_open = self.circuit is not None and self.circuit.state == "open"
        return is_open or self.paused or not self.starting

    def has_free_slot(self) -> bool:
        return self.running + len(self.waiting) < self.options.concurrency

    def next_job(self) -> Job | None:
        try:
            return self.waiting.popleft()
        except IndexError:
            return None

    def take_surplus(self, handler_time: float) -> Iterator[Job]:
        """Calls now take at least this long: give up what a slower handler would not fetch."""
        self._handler_time = max(handler_time, self._handler_time or 0)
        with suppress(IndexError):
            while len(self.waiting) > prefetch_depth(self.options, self._handler_time):
                yield self.waiting.pop()
