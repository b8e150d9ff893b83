"""What a backend provides. Policy lives above these ports; nothing here is public.

Every coroutine runs on the I/O thread and must not block it. None may hang on a dead connection:
it raises `Unavailable`, and the next call connects again. What cannot succeed without a change by
the user is a `ConfigError`, and a lack of room is `QueueFull`. No error text holds a password.
"""

from collections.abc import AsyncGenerator, Sequence
from typing import Literal, Protocol

from msgspec import Struct

from postroad.core.envelope import MAX_BODY_BYTES, DeadLetter, Delivery, Envelope, Outgoing
from postroad.core.outcomes import Outcome
from postroad.core.specs import Catalog, QueueSpec
from postroad.ports.store import Store


class Features(Struct, frozen=True, kw_only=True):
    """Where brokers differ. It drives the worker's checks and the contract suite's skips."""

    remote: bool
    """Whether a worker can be cut off while others go on, and so must drop unrenewed leases."""
    partitioned: bool = False
    """Whether key order comes from owned partitions, so that a keyed retry waits in the worker."""
    replay: bool = True
    """Whether events stay in a log, for `start=` and `replay`."""
    max_body_bytes: int = MAX_BODY_BYTES
    """The largest body that it takes with its default settings."""
    max_hold: float | None = None
    """How long a worker can hold a message before the broker takes it back."""
    expiry: float | None = None
    """How long a message or dead letter can wait before the broker drops it."""
    stand_in: str | None = None
    """What it is tested against, if that is not the real service."""


class ConsumerSpec(Struct, frozen=True):
    """A queue to consume, and on what terms."""

    spec: QueueSpec
    lease: float
    ack_first: bool
    """Its deliveries have left the queue when they are handed over, and have no receipt."""


class Credit(Struct, frozen=True):
    """How much more a worker wants from a queue."""

    queue: str
    count: int
    bytes: int
    """Stop once this many have been taken, so that one message always fits."""
    depth: int
    """How many it would hold at most, those it has included: for brokers that push."""


class QueueStats(Struct):
    """None stands for what the broker cannot tell."""

    name: str
    ready: int | None
    """Those that wait for a worker, or for an earlier message with their key."""
    unacked: int | None
    delayed: int | None
    dead: int | None
    consumers: int | None
    oldest_age: float | None
    """Seconds for which the oldest ready message has been waiting."""


Severity = Literal["problem", "warning", "note"]


class Finding(Struct, frozen=True):
    """The texts are whole sentences. Only a problem makes `doctor` exit non-zero."""

    severity: Severity
    check: str
    """A stable name for scripts, such as no-consumers."""
    finding: str
    evidence: str
    remedy: str
    queue: str | None = None


class ConsumerListener(Protocol):
    """How a consumer calls back its worker, on the I/O thread."""

    def wake(self) -> None:
        """`settle_and_fetch` may now deliver something, or has an error or a chore to attend to."""

    def lost(self, deliveries: Sequence[Delivery]) -> None:
        """These are no longer ours. Their outcomes still follow, and must be ignored."""


class Consumer(Protocol):
    """One worker's hold on its queues. The worker makes one call at a time."""

    async def settle_and_fetch(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[Delivery]:
        """Settle, then return what is there now, without waiting for more.

        Of an ordered queue, only the earliest unsettled message of a key is delivered, whichever
        consumer asks. An outcome counts only while its delivery is still ours, so repeating one
        after an error is harmless. A deleted queue raises `QueueMissing`.
        """

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        """Keep these for another lease from now, and report those that are `lost`."""

    async def is_drained(self, horizon: float) -> bool:
        """Whether the queues have no work, with any consumer, now or for `horizon` seconds."""

    async def stop(self) -> None:
        """No more will be demanded: give back whatever was fetched but not delivered."""

    async def close(self) -> None:
        """Leave, once every outcome has reached the broker."""


class ConsumerFactory(Protocol):
    """The part of a broker that a worker draws on."""

    features: Features

    async def declare(self, queues: Sequence[QueueSpec]) -> None:
        """Create or update queues. A subscription gains events and never loses one.

        A new subscription with a `start` gets the log from there, each key's history before its
        live events. That must hold if the process dies midway and another declares it again.
        """

    def consumer(self, sources: Sequence[ConsumerSpec], listener: ConsumerListener) -> Consumer: ...


class Inspector(Protocol):
    """Looking into a broker and mending it. Generators work in pages of bounded size."""

    async def catalog(self) -> Catalog:
        """Every queue and event that has been declared or sent to."""

    async def stats(self, queues: Sequence[QueueSpec]) -> list[QueueStats]: ...

    async def check_health(self) -> list[Finding]:
        """What `doctor` should say of the broker's own settings and state."""
        return []

    def dead_letters(self, queue: QueueSpec) -> AsyncGenerator[list[DeadLetter], None]:
        """Those that exist now, oldest first. Reading changes nothing."""

    async def redrive(self, queue: QueueSpec, letters: Sequence[DeadLetter]) -> int:
        """Move letters of the page being read to the queue's end, at attempt 1. Say how many."""

    async def discard(self, queue: QueueSpec, letters: Sequence[DeadLetter]) -> int:
        """Delete letters of the page being read. Say how many."""

    def read_log(
        self, queue: QueueSpec, since: float, until: float
    ) -> AsyncGenerator[list[Envelope], None]:
        """The logged events of a subscription with since <= published_at < until, in order."""

    def purge(self, queue: QueueSpec) -> AsyncGenerator[int, None]:
        """Delete what waits in the queue, delays included. Yield how many went at each step."""

    async def remove(self, queue: QueueSpec) -> None:
        """Delete the queue with its messages, dead letters and subscriptions."""


class Broker(ConsumerFactory, Protocol):
    inspector: Inspector
    store: Store | None = None
    backpressure: str | None = None
    """Why the broker is holding sends back for lack of room, while it is."""

    async def send(self, messages: Sequence[Outgoing]) -> dict[int, Exception]:
        """Store messages durably and in order. Return the errors of refused ones, by index.

        A destination that does not exist is created, and one that does is left as it is. An event
        goes to the log and to every subscription.
        """

    async def prune(self) -> None:
        """Drop what has expired and give its room back. Any process may call it at any time."""

    async def close(self) -> None: ...
