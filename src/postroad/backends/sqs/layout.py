"""The names of queues and topics, and the limits that SQS puts on them."""

import hashlib
import re

from postroad.core.specs import QueueSpec

VERSION = 1
"""The version of the stored format, which covers names, tags and message attributes."""

MAX_MESSAGE_BYTES = 2**20
MAX_BODY_BYTES = MAX_MESSAGE_BYTES - 64 * 2**10
"""This leaves room for attributes, which grow when a message is retried or dead-lettered."""
MAX_DELAY = 900
MAX_HOLD = 12 * 3_600 - 600
"""SQS can hide a message for 12 hours after a receive. The margin allows for clock skew."""
MAX_LEASE = 6 * 3_600
"""A lease must be well below `MAX_HOLD`, as a message is given up once a lease no longer fits."""
RETENTION = 14 * 86_400
COUNT_LAG = 60

_FIFO, _DEAD, _RETRY = ".fifo", "--dead", "--retry"
_MAX_STEM_LENGTH = 80 - len(_RETRY + _FIFO)
_PLAIN_NAME = re.compile(r"\w+(\.\w+)*", re.ASCII)


class SQSNames:
    """Gives the AWS names of the queues and topics in one namespace.

    Each Postroad queue is a main SQS queue and a dead-letter queue. An ordered one also has a retry
    queue.
    """

    def __init__(self, namespace: str) -> None:
        self.prefix = f"{namespace}-"

    def main(self, queue: QueueSpec) -> str:
        return self._stem(queue.name) + _FIFO * queue.ordered

    def retry(self, queue: QueueSpec) -> str:
        """Only an ordered queue has a retry queue."""
        return self._stem(queue.name) + _RETRY + _FIFO

    def dead(self, queue: QueueSpec) -> str:
        return self._stem(queue.name) + _DEAD

    def consumed(self, queue: QueueSpec) -> list[str]:
        """The SQS queues that workers receive from, with the retry queue first."""
        return [self.retry(queue), self.main(queue)] if queue.ordered else [self.main(queue)]

    def all_queues(self, queue: QueueSpec) -> list[str]:
        """Every SQS queue in order of creation. The main queue is last, so it implies the rest."""
        return [self.dead(queue), *self.consumed(queue)]

    def topic(self, name: str) -> str:
        return self._stem(name) + _FIFO

    def _stem(self, name: str) -> str:
        """Turn dots into hyphens, and add a digest if the result is ambiguous or too long."""
        stem = self.prefix + re.sub(r"\W", "-", name, flags=re.ASCII)
        if _PLAIN_NAME.fullmatch(name) and len(stem) <= _MAX_STEM_LENGTH:
            return stem
        suffix = f"--{digest(name)[:16]}"
        return stem[: _MAX_STEM_LENGTH - len(suffix)] + suffix


def is_fifo(name: str) -> bool:
    return name.endswith(_FIFO)


def is_main(name: str) -> bool:
    return not name.endswith((_DEAD, _RETRY + _FIFO))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
