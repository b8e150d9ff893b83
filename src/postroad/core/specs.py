"""What a broker is told about queues and events."""

from msgspec import Struct

DEFAULT_PARTITIONS = 16
DEFAULT_RETENTION = 7 * 86_400.0


class EventSpec(Struct, frozen=True):
    """A kind of event. Brokers store these as JSON, so never remove or rename a field."""

    name: str
    topic: str
    key: str | None = None
    """The field of the JSON body that holds the key."""
    retention: float = DEFAULT_RETENTION
    partitions: int = DEFAULT_PARTITIONS


class QueueSpec(Struct, frozen=True):
    """A task's queue, or a subscription's if it has `events`. It is stored like `EventSpec`."""

    name: str
    events: tuple[EventSpec, ...] = ()
    key: str | None = None
    """For a task, the field of the JSON body that holds the key."""
    ordered: bool = False
    partitions: int = DEFAULT_PARTITIONS
    start: float | None = None
    """Where in the log a new subscription begins, as a timestamp. With None it gets only new
    events."""
    tenant: str | None = None
    """The `tenant` option of the queue's handler, if its tenants take turns."""
    priority: str | None = None
    """The `priority` option of the queue's task, if it has levels."""


class SkipRules(Struct, frozen=True):
    """The options by which a subscription skips events. The store keeps these as JSON."""

    once: dict[str, str] | None = None
    """None without `once`. Otherwise the field that identifies duplicates, by event, if any."""
    expires: float | None = None


class Catalog(Struct, frozen=True):
    """All that has been declared on a broker, by name."""

    queues: dict[str, QueueSpec]
    events: dict[str, EventSpec]
