"""The order in which the prefetched jobs of a task with `priority` start."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain

from postroad.core.priorities import LEVELS, TURN_EVERY, level_of
from postroad.runtime import native
from postroad.worker.job import Job


class ReadyByPriority:
    """Stands in for the deque of a queue's ready jobs, and like it is safe between threads.

    The first job is one of the highest level, unless another level has waited `TURN_EVERY` turns.
    """

    def __init__(self, default: str) -> None:
        self._default = default
        self._levels: dict[str, deque[Job]] = {level: deque() for level in LEVELS}
        self._lock = native.Lock()
        self._turn = 0
        self._last_turns = dict.fromkeys(self._levels, 0)

    def __len__(self) -> int:
        return sum(map(len, self._levels.values()))

    def __iter__(self) -> Iterator[Job]:
        with self._lock:
            return iter(list(chain(*self._levels.values())))

    def extend(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            for job in jobs:
                self._level_of(job).append(job)

    def appendleft(self, job: Job) -> None:
        with self._lock:
            self._level_of(job).appendleft(job)

    def remove(self, job: Job) -> None:
        with self._lock:
            self._level_of(job).remove(job)

    def popleft(self) -> Job:
        with self._lock:
            waiting = [level for level, jobs in self._levels.items() if jobs]
            level = waiting[0]  # This raises IndexError if there is no job, as a deque does.
            self._turn += 1
            for lower in waiting[1:]:
                if self._turn - self._last_turns[lower] >= TURN_EVERY:
                    level = lower
            self._last_turns[level] = self._turn
            return self._levels[level].popleft()

    def pop(self) -> Job:
        """Remove the latest job of the lowest level."""
        with self._lock:
            return [jobs for jobs in self._levels.values() if jobs][-1].pop()

    def _level_of(self, job: Job) -> deque[Job]:
        return self._levels[level_of(job.delivery.envelope, self._default)]
