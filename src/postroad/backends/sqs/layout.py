"""The names of queues and topics, and the limits that SQS puts on them."""

import hashlib
import re

from postroad.core.specs import QueueSpec

VERSION = 1
"""Of names, tags and message attributes together."""

MAX_MESSAGE_BYTES = 2**20
MAX_BODY_BYTES = MAX_MESSAGE_BYTES - 64 * 2**10
"""The rest is for attributes, which grow when a message is retried or given up."""
MAX_DELAY = 900
MAX_HOLD = 12 * 3_600 - 600
"""SQS allows 12 hours from a receive. The margin is for clocks that differ."""
MAX_LEASE = 6 * 3_600
"""A message is let go when less than a lease is left of its hold."""
RETENTION = 14 * 86_400

_FIFO, _DEAD, _RETRY = ".fifo", "--dead", "--retry"
_LONGEST_STEM = 80 - len(_RETRY + _FIFO)
_PLAIN_NAME = re.compile(r"\w+(\.\w+)*", re.ASCII)


class Layout:
    def __init__(self, namespace: str) -> None:
        self.prefix = f"{namespace}-"

    def main(self, queue: QueueSpec) -> str:
        return self._stem(queue.name) + _FIFO * queue.ordered

    def retry(self, queue: QueueSpec) -> str:
        """Only an ordered queue has one."""
        return self._stem(queue.name) + _RETRY + _FIFO

    def dead(self, queue: QueueSpec) -> str:
        return self._stem(queue.name) + _DEAD

    def live(self, queue: QueueSpec) -> list[str]:
        """Those that workers receive from."""
        return [self.retry(queue), self.main(queue)] if queue.ordered else [self.main(queue)]

    def parts(self, queue: QueueSpec) -> list[str]:
        """The main one is last: where that exists, so do the others."""
        return [self.dead(queue), *self.live(queue)]

    def topic(self, name: str) -> str:
        return self._stem(name) + _FIFO

    def _stem(self, name: str) -> str:
        """Dots become hyphens. A name that this cannot tell from others gets its digest too."""
        stem = self.prefix + re.sub(r"\W", "-", name, flags=re.ASCII)
        if _PLAIN_NAME.fullmatch(name) and len(stem) <= _LONGEST_STEM:
            return stem
        ending = f"--{digest(name)[:16]}"
        return stem[: _LONGEST_STEM - len(ending)] + ending


def is_fifo(name: str) -> bool:
    return name.endswith(_FIFO)


def is_main(name: str) -> bool:
    return not name.endswith((_DEAD, _RETRY + _FIFO))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
