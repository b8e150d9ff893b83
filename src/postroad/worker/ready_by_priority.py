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
        self._in_order = tuple(self._levels.values())
        self._lock = native.Lock()
        self._turn = 0
        self._normal_is_due = self._low_is_due = TURN_EVERY

    def __len__(self) -> int:
        return sum(map(len, self._levels.values()))

    def __iter__(self) -> Iterator[Job]:
        with self._lock:
            return iter(list(chain(*self._levels.values())))

    def extend(self, jobs: Iterable[Job]) -> None:
        levels, default = self._levels, self._default
        with self._lock:
            for job in jobs:
                levels[level_of(job.delivery.envelope, default)].append(job)

    def appendleft(self, job: Job) -> None:
        with self._lock:
            self._level_of(job).appendleft(job)

    def remove(self, job: Job) -> None:
        with self._lock:
            self._level_of(job).remove(job)

    def popleft(self) -> Job:
        high, normal, low = self._in_order
        with self._lock:
            turn = self._turn + 1
            if low and (turn >= self._low_is_due or not (high or normal)):
                jobs, self._low_is_due = low, turn + TURN_EVERY
            elif normal and (turn >= self._normal_is_due or not high):
                jobs, self._normal_is_due = normal, turn + TURN_EVERY
            else:
                jobs = high
            job = jobs.popleft()  # This raises IndexError if there is no job, as a deque does.
            self._turn = turn
            return job

    def pop(self) -> Job:
        """Remove the latest job of the lowest level."""
        with self._lock:
            return [jobs for jobs in self._levels.values() if jobs][-1].pop()

    def _level_of(self, job: Job) -> deque[Job]:
        return self._levels[level_of(job.delivery.envelope, self._default)]
