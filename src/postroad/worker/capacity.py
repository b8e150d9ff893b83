"""What all the handlers of a process share: threads, and room for buffered bodies."""

import threading
from collections import deque
from collections.abc import Callable, Iterable

from postroad.core.handler import Handler

_MOST_THREADS = 256
_MOST_BYTES = 256 * 2**20
_IDLE_SECONDS = 60.0


class Capacity:
    def __init__(self, handlers: Iterable[Handler]) -> None:
        # A cap never undercuts what one handler was explicitly given.
        options = [handler.options for handler in handlers]
        self.threads = ThreadPool(max([_MOST_THREADS, *(each.concurrency for each in options)]))
        self._most_bytes = max([_MOST_BYTES, *(each.prefetch_bytes for each in options)])
        self._held: dict[object, int] = {}

    def spare_bytes(self, holder: object, held: int) -> int:
        """What is left, now that `holder` holds this much."""
        self._held[holder] = held
        return self._most_bytes - sum(self._held.values())


class ThreadPool:
    """Daemon threads, started on demand. The standard pool's would keep a stuck process alive."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._threads = 0
        self._idle = 0
        self._dismissed = False
        self._work: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()

    @property
    def is_oversubscribed(self) -> bool:
        return self._threads >= self._most and bool(self._work)

    def submit(self, work: Callable[[], None]) -> None:
        with self._changed:
            self._work.append(work)
            self._changed.notify()
            if len(self._work) <= self._idle or self._threads >= self._most:
                return
            self._threads += 1
        threading.Thread(target=self._serve, name="postroad-handler", daemon=True).start()

    def dismiss(self) -> None:
        """Have threads end as soon as they are idle."""
        with self._changed:
            self._dismissed = True
            self._changed.notify_all()

    def _serve(self) -> None:
        while work := self._next():
            work()

    def _next(self) -> Callable[[], None] | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._work or self._dismissed, _IDLE_SECONDS)
            self._idle -= 1
            if self._work:
                return self._work.popleft()
            self._threads -= 1
            return None
