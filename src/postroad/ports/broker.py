"""The interface that each broker's backend implements. The docstrings are the contract.

Every coroutine except `DirectSender.send` runs on the I/O thread, and must not block it. No call
may hang on a dead connection: it raises `Unavailable`, and the next call connects again. A call
that cannot succeed until the user changes something raises `ConfigError`. A lack of room is
`QueueFull`. No error's text may hold a password.
"""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import TYPE_CHECKING, Literal, Protocol

from msgspec import Struct, field

from postroad.core.envelope import MAX_BODY_BYTES, Delivery, Envelope, Outgoing, StoredLetter
from postroad.core.errors import ConfigError
from postroad.core.outcomes import Outcome
from postroad.core.specs import Catalog, QueueSpec
from postroad.ports.store import Store

if TYPE_CHECKING:  # It loads asyncio, which the supervisor must not.
    from postroad.runtime.callers import Caller


class Features(Struct, frozen=True, kw_only=True):
    """How a broker differs from others. Workers adapt to it, and contract tests skip by it."""

    remote: bool
    """Whether one worker can be cut off while others go on. If so, a worker that could not renew a
    lease must assume that the message has gone to another."""
    partitioned: bool = False
    """Whether keys are ordered by giving each partition to one worker. If so, the retry of a keyed
    message waits in that worker instead of in the broker."""
    partial_sends: bool = False
    """Whether one `send` can refuse a message and store a later one."""
    replay: bool = True
    """Whether events stay in a log, for `start=` and `replay`."""
    copies_events: bool = True
    """Whether each subscription has its own copy of an event. If not, it reads the log, and so
    loses the events that it has not handled when their retention ends."""
    peek: bool = True
    """Whether a queue's messages can be read without that counting as a delivery."""
    reads_ahead: bool = False
    """Whether a consumer fetches in the background. If so, a `Credit` with a count of 0 keeps it
    doing that, while it delivers nothing."""
    max_unsettled: int | None = None
    """If set, a partition delivers nothing more while a worker holds this many of its messages."""
    tenant_turns: bool = False
    """Whether the broker itself takes turns among a queue's tenants, and can pass over some."""
    max_body_bytes: int = MAX_BODY_BYTES
    """The largest body that the broker takes with its default settings."""
    max_hold: float | None = None
    """How long a worker can hold a message before the broker takes it back."""
    expiry: float | None = None
    """How long a message or dead letter can wait before the broker drops it."""
    count_lag: float = 0
    """How many seconds out of date the counts in `QueueStats` can be."""
    stand_in: str | None = None
    """The imitation that the backend is tested against, if it is not tested on the real service."""


class ConsumerSpec(Struct, frozen=True):
    """A queue to consume, with the length of its leases in seconds and the time of its acks."""

    spec: QueueSpec
    lease: float
    ack_first: bool
    """If True, a message leaves the queue as it is delivered, and its delivery has no receipt."""
    tenant_of: Callable[[Envelope], str] | None = None
    """Set if the queue's tenants take turns. It names the tenant of any message."""


class Credit(Struct, frozen=True):
    """How many more messages a worker is ready to take from a queue."""

    queue: str
    count: int
    bytes: int
    """Stop once this many bytes have been taken. A single message may exceed it."""
    depth: int
    """How many messages the worker would hold in all. Brokers that push use it as the prefetch."""
    skip_tenants: frozenset[str] = frozenset()
    """Take nothing of these tenants. Only a broker with `Features.tenant_turns` heeds this."""
    per_tenant: int | None = None
    """Take at most this many messages of each tenant. This too needs `Features.tenant_turns`."""


class QueueStats(Struct):
    """How many messages a queue has in each state. A figure that the broker cannot give is None."""

    name: str
    ready: int | None
    """Messages that wait for a worker, or for an earlier message with their key."""
    unacked: int | None
    delayed: int | None
    dead: int | None
    consumers: int | None
    oldest_age: float | None
    """Seconds for which the oldest ready message has been waiting."""
    priorities: dict[str, int] = field(default_factory=dict)
    """How many of the ready messages each level of `priority` has, the highest level first."""


MessageState = Literal["waiting", "delayed", "running"]
"""The states that `QueueStats` counts as ready, delayed and unacked."""


class QueuedMessage(Struct, gc=False):
    """A message that `peek` has found in a queue."""

    envelope: Envelope
    state: MessageState
    attempt: int
    """The number of the attempt that is running, or that comes next."""
    due: float | None = None
    """When a delayed message may run."""


class Lookup(Struct, frozen=True):
    """Asks for the messages that have one of these ids, and also those that have this key.

    It lets a broker use an index. One that has none may yield other messages too.
    """

    ids: tuple[str, ...] = ()
    key: str | None = None


class TenantBacklog(Struct, frozen=True):
    """How many messages of one tenant wait for its turn. Delayed and running ones do not count."""

    name: str
    """It is empty for the messages whose tenant field is null."""
    ready: int


Severity = Literal["problem", "warning", "note"]


class Finding(Struct, frozen=True):
    """One thing that `doctor` reports, in whole sentences.

    Only the severity "problem" makes the command exit with a non-zero code.
    """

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
        """Ask the worker to call `settle_and_fetch`: a message, an error or other work waits."""

    def lost(self, deliveries: Sequence[Delivery]) -> None:
        """Tell the worker that another worker may have these messages now.

        The worker still passes their outcomes to `settle_and_fetch`, which must ignore them.
        """


class Consumer(Protocol):
    """Fetches and settles messages for one worker. The worker makes one call at a time."""

    async def settle_and_fetch(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[Delivery]:
        """Settle the outcomes, then return the messages that are ready now, without waiting.

        An ordered queue delivers only the earliest unsettled message of each key, whichever
        consumer asks. An outcome counts only while its delivery is still ours, so repeating one
        after an error is harmless. A deleted queue raises `QueueMissing`.
        """

    def has_more(self, queue: str) -> bool:
        """Whether messages are on their way, although the last call gave fewer than its credit."""
        return False

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        """Renew the leases of these deliveries, and tell the listener which ones are `lost`."""

    async def is_drained(self, horizon: float) -> bool:
        """Whether no consumer holds a message, and none is due within `horizon` seconds."""

    async def stop(self) -> None:
        """The worker will fetch no more. Give back what was prefetched but not delivered to it."""

    async def close(self) -> None:
        """Disconnect, once every outcome has reached the broker."""


class ConsumerFactory(Protocol):
    """The part of a broker that a worker needs in order to consume."""

    features: Features

    async def declare(self, queues: Sequence[QueueSpec], *, by_sender: bool = False) -> None:
        """Create or update queues. A subscription gains events and never loses one.

        A new subscription with a `start` gets the log from there, each key's history before its
        live events. That must hold if the process dies midway and another declares it again.

        A process that only sends passes `by_sender`. It may run older or newer code than the
        workers, so it creates missing queues and adds events, but changes nothing else.
        """

    def consumer(self, sources: Sequence[ConsumerSpec], listener: ConsumerListener) -> Consumer:
        """Create a consumer of these queues, which calls back `listener`."""


class Inspector(Protocol):
    """What operators do with a broker. The generators yield pages of bounded size."""

    async def require_existing(self) -> None:
        """Raise `MissingDatabase` if any other call would create the broker's database."""
        return

    async def catalog(self) -> Catalog:
        """Every queue and event that has been declared or sent to."""

    async def existing(self, queues: Sequence[QueueSpec]) -> list[str]:
        """The names of all queues, or at least of those among `queues` that exist.

        This needs only a worker's permissions, which on some brokers do not include listing queues.
        """
        return list((await self.catalog()).queues)

    async def stats(self, queues: Sequence[QueueSpec]) -> list[QueueStats]:
        """The message counts of each of these queues."""

    async def check_health(self) -> list[Finding]:
        """What `doctor` should say of the broker's own settings and state."""
        return []

    def peek(
        self, queue: QueueSpec, state: MessageState, lookup: Lookup | None = None
    ) -> AsyncGenerator[list[QueuedMessage], None]:
        """The queue's messages in one state, if `Features.peek` is set. This changes nothing.

        A key's waiting messages come in their order. The pages are no snapshot, so a message that
        moves meanwhile may be missed or come twice. A long search may yield empty pages.
        """
        raise ConfigError(f"This broker cannot list the messages of {queue.name}.")

    async def tenants(self, queue: QueueSpec, limit: int) -> list[TenantBacklog]:
        """Up to `limit` tenants that wait for a turn, the deepest backlog first, then by name."""
        return []

    def dead_letters(
        self, queue: QueueSpec, lookup: Lookup | None = None
    ) -> AsyncGenerator[list[StoredLetter], None]:
        """The dead letters that exist now, oldest first. Reading them changes nothing.

        With a lookup, a page may be empty.
        """

    async def redrive(self, queue: QueueSpec, letters: Sequence[StoredLetter]) -> int:
        """Requeue dead letters at attempt 1, and return how many were moved.

        They must be from the page that an open `dead_letters` generator has just yielded.
        """

    async def discard(self, queue: QueueSpec, letters: Sequence[StoredLetter]) -> int:
        """Delete dead letters, chosen as for `redrive`, and return how many were deleted."""

    def read_log(
        self, queue: QueueSpec, since: float, until: float
    ) -> AsyncGenerator[list[Envelope], None]:
        """The logged events of a subscription with since <= published_at < until, in order."""

    def purge(self, queue: QueueSpec) -> AsyncGenerator[int, None]:
        """Delete the queue's ready and delayed messages. Yield how many each step deleted."""

    async def remove(self, queue: QueueSpec) -> None:
        """Delete the queue with its messages, dead letters and subscriptions."""


class DirectSender(Protocol):
    """Stores one small message at a time from the caller's own thread.

    Its calls never overlap. After one has raised, the next call is `open` or `close`.
    """

    async def open(self) -> None:
        """Connect, unless the connection is open already."""

    async def send(self, caller: "Caller", message: Outgoing, deadline: float) -> bool:
        """Store the message as durably as `Broker.send` does, and wait only through `caller`.

        Return True once it is confirmed. After False or `Unavailable`, the message is given to
        `Broker.send`; `Unavailable` also stops direct sends until the next `open`. Any other error
        reaches the user. `deadline` is a value of `time.monotonic()`.
        """

    async def close(self) -> None:
        """Close the connection, if it is open."""


class Broker(ConsumerFactory, Protocol):
    """A connection to one broker. It connects at its first call."""

    inspector: Inspector
    store: Store | None = None
    direct_sender: DirectSender | None = None
    backpressure: str | None = None
    """While the broker holds sends back for lack of room, a sentence that says why."""

    async def send(self, messages: Sequence[Outgoing]) -> dict[int, Exception]:
        """Store messages durably and in order. Return the errors of refused ones, by index.

        A destination that does not exist is created, and one that does is left as it is. An event
        goes to the log and to every subscription.
        """

    async def prune(self) -> None:
        """Delete what has expired, and free its storage. Any process may call it at any time."""

    async def close(self) -> None:
        """Close the connections to the broker."""
