"""The options of `@app.task` and `@app.on`: their types, defaults and rules."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Any, Literal, TypedDict

from postroad.core.breaker import Breaker
from postroad.core.codec.signatures import signature_of
from postroad.core.durations import Duration, to_seconds, to_timestamp
from postroad.core.errors import ConfigError, did_you_mean
from postroad.core.fields import Fields, join_fields
from postroad.core.priorities import LEVELS, Priority
from postroad.core.schedule import Schedule, to_schedule
from postroad.core.specs import DEFAULT_PARTITIONS

Recover = Callable[[Any, Any], object]

DEFAULT_KEEP_RESULT = 86_400.0


class _CommonOptions(TypedDict, total=False):
    """The options that tasks, workflows and subscriptions all take."""

    attempts: int | None
    """How often a message is tried, the first time included. The default is 15. None has no
    limit."""
    min_backoff: Duration
    """The wait before the first retry, 1 s by default. It doubles with each further one."""
    max_backoff: Duration
    """The wait at which the doubling stops, 1 h by default."""
    retry_on: type[BaseException] | tuple[type[BaseException], ...] | None
    """Only these exceptions are tried again, besides `Retry` and timeouts. Any other dead-letters
    the message at once. By default every exception is tried again."""
    expires: Duration | None
    """No attempt starts later than this after the message was first due. It is then dropped."""
    recover: Recover | None
    """Called as `recover(message, error)` when a message is about to be dead-lettered."""
    timeout: Duration | None
    """A call that runs longer is a failed attempt. The default is 30 min. None has no limit."""
    lease: Duration
    """How long a dead worker's messages stay hidden from other workers, 30 s by default."""
    concurrency: int
    """How many calls run at once in each process, 10 by default."""
    once: bool | Fields
    """Skip duplicates. True compares message ids. The name of a field, or a tuple of names,
    compares those values."""
    once_for: Duration
    """How long `once` remembers a handled message, 7 days by default."""


class _HandlerOptions(_CommonOptions, total=False):
    """The options that tasks and subscriptions take, but not workflows."""

    ack: Literal["after", "before"]
    """Whether a message leaves its queue "after" the call, or "before" it and so runs at most
    once."""
    prefetch: int | None
    """How many messages each process holds, running ones included. The default is automatic."""
    prefetch_bytes: int
    """How many bytes of messages each process holds, 64 MiB by default."""
    partitions: int
    """How many workers can share an ordered queue on RabbitMQ, or a task on Kafka."""
    rate: str | None
    """How often calls may start, over all workers together, such as "100/s"."""
    tenant: Fields | None
    """The field, or a tuple of fields, that says whose message it is. Tenants take turns."""
    tenant_concurrency: int | None
    """How many calls of one tenant run at once, over all workers together."""
    tenant_rate: str | None
    """How often one tenant's calls may start, over all workers together, such as "20/s"."""
    breaker: Breaker | None
    """Stops a process from taking messages for a while after several failures in a row."""
    isolate: bool
    """Run each call in a child process, which is killed at its timeout."""


class WorkflowOptions(_CommonOptions, total=False):
    """The keyword arguments of `@app.workflow`. Their defaults are in `Options`."""

    keep_result: Duration | bool
    """How long the state and return value are kept after the end. True is a day. By default a
    workflow's are kept for 7 days, and a task's not at all."""
    cron: str | None
    """A schedule on which to run it, such as "30 9 * * MON-FRI"."""
    every: Duration | None
    """An interval at which to run it, such as "90m". Give this or `cron`."""
    timezone: str | tzinfo
    """The time zone of `cron`, such as "Europe/Paris". The default is UTC."""


class TaskOptions(_HandlerOptions, WorkflowOptions, total=False):
    """The keyword arguments of `@app.task`. Their defaults are in `Options`."""

    key: Fields | None
    """The parameter to order by, or a tuple of them. Calls with the same values there run one at a
    time, in order."""
    debounce: Duration | None
    """Of the messages with one key that wait, only the latest runs, once the key has been quiet for
    this long. Without a `key`, the whole task is one key."""
    priority: Priority | None
    """Gives the task the levels "high", "normal" and "low", and names the one that its messages
    have unless `using(priority=)` says otherwise."""
    max_depth: int | None
    """How many messages may wait in the queue before `when_full` applies to a send."""
    when_full: Literal["reject", "block"]
    """Whether a send to a full queue raises `QueueFull` at once, or first waits for room."""


class UnbatchedOptions(_HandlerOptions, total=False):
    """The keyword arguments of `@app.on` that do not decide what its function takes."""

    ordered: bool
    """A subscription is ordered if its event has a key. False opts out."""
    start: Literal["now", "earliest"] | datetime
    """Where in the event log a new subscription begins. The default is "now"."""


class SubscriptionOptions(UnbatchedOptions, total=False):
    """The keyword arguments of `@app.on`. Their defaults are in `Options`."""

    batch_size: int | None
    """Call the function with a list of up to this many events."""
    batch_wait: Duration
    """How long events wait for their batch to fill, 1 s by default."""


@dataclass(frozen=True, slots=True)
class Options:
    """Checked options, with durations in seconds."""

    attempts: int | None = 15
    min_backoff: float = 1
    max_backoff: float = 3_600
    retry_on: tuple[type[BaseException], ...] | None = None
    expires: float | None = None
    recover: Recover | None = None
    timeout: float | None = 1_800
    ack: Literal["after", "before"] = "after"
    lease: float = 30
    concurrency: int = 10
    prefetch: int | None = None
    prefetch_bytes: int = 64 * 2**20
    partitions: int = DEFAULT_PARTITIONS
    key: str | None = None
    ordered: bool | None = None
    start: float | None = None
    once: bool | str = False
    once_for: float = 7 * 86_400
    rate: float | None = None
    """How many calls may start in a second."""
    tenant: str | None = None
    tenant_concurrency: int | None = None
    tenant_rate: float | None = None
    breaker: Breaker | None = None
    isolate: bool = False
    max_depth: int | None = None
    when_full: Literal["reject", "block"] = "reject"
    schedule: Schedule | None = None
    keep_result: float | None = None
    debounce: float | None = None
    priority: Priority | None = None
    batch_size: int | None = None
    batch_wait: float = 1
    is_workflow: bool = False
    """Whether these were given to `@app.workflow`."""


_DEFAULTS = Options()
_REQUIRES = {
    "once_for": "once",
    "when_full": "max_depth",
    "timezone": "cron",
    "batch_wait": "batch_size",
    "tenant_concurrency": "tenant",
    "tenant_rate": "tenant",
}
"""Each of these options is allowed only together with the option that it maps to."""


_AT_MOST_ONCE = "which runs a message at most once"
_CANNOT_WAIT = "with which a message cannot go back to wait for its turn"
CONFLICTS = {
    ("attempts", "ack"): _AT_MOST_ONCE,
    ("retry_on", "ack"): _AT_MOST_ONCE,
    ("once", "ack"): _AT_MOST_ONCE,
    ("key", "ack"): "since order needs the ack after the handler",
    ("keep_result", "ack"): "with which a crash would leave a result waiting for ever",
    ("debounce", "ack"): _CANNOT_WAIT,
    ("tenant_concurrency", "ack"): _CANNOT_WAIT,
    ("tenant_rate", "ack"): _CANNOT_WAIT,
    ("priority", "key"): "whose messages run in the order in which they were sent",
    ("cron", "every"): "which also says when to run",
    ("once", "debounce"): "whose last send would be lost if it were skipped as a duplicate",
    ("batch_size", "ack"): "with which the parts of a failed batch could not run again",
    ("batch_size", "once"): "which records one message as done for each call",
    ("batch_size", "tenant"): "since a batch holds the events of many tenants",
}
"""The pairs of options that are refused together, with the reason. All other pairs combine, except
that a subscription's key comes from its events, so `EventHandler` checks that one. "ack" here means
ack="before"."""


def _is_in_use(name: str, value: object) -> bool:
    """False for the value that turns an option off, which is the same as not giving the option."""
    default = getattr(_DEFAULTS, name, None)
    if name == "ack":
        return value != default
    # Any other option can be off only if it is off by default. So `attempts=None` is a setting.
    return value is not default or default not in (None, False)


def read_options(
    given: Mapping[str, Any], kind: type[WorkflowOptions] | type[SubscriptionOptions]
) -> Options:
    """Check the options that a user gave, and fill in the defaults."""
    for name in given.keys() - kind.__annotations__.keys():
        raise _unknown(name, kind)
    values = {name: _READERS[name](name, value) for name, value in given.items()}
    in_use = {name for name, value in values.items() if _is_in_use(name, value)}
    for name, main in _REQUIRES.items():
        if name in in_use and main not in in_use:
            raise ConfigError(f"{name}={given[name]!r} means nothing without {main}=. Add that.")
    for (first, second), reason in CONFLICTS.items():
        if first in in_use and second in in_use:
            raise ConfigError(
                f"{first}={given[first]!r} cannot go with {second}={given[second]!r}, {reason}."
                " Remove one of them."
            )
    if "ack" in in_use:
        values["attempts"] = 1
    timing = values.pop("cron", None), values.pop("every", None), values.pop("timezone", None)
    values["schedule"] = to_schedule(*timing)
    shortest = values.setdefault(
        "min_backoff", min(_DEFAULTS.min_backoff, values.get("max_backoff", _DEFAULTS.max_backoff))
    )
    if values.setdefault("max_backoff", max(_DEFAULTS.max_backoff, shortest)) < shortest:
        raise ConfigError(
            f"min_backoff={given['min_backoff']!r} is longer than"
            f" max_backoff={given['max_backoff']!r}. Swap them, or raise the maximum."
        )
    options = Options(**values, is_workflow=kind is WorkflowOptions)
    if options.batch_size and options.expires and options.expires <= options.batch_wait:
        raise ConfigError(
            f"With expires={given['expires']!r}, events would expire while they wait"
            f" {options.batch_wait:g} s for their batch to fill. Give a shorter batch_wait."
        )
    return options


def to_count(name: str, value: object, maximum: int | None = None) -> int:
    if type(value) is not int or not 1 <= value <= (maximum or value):
        limits = f"from 1 to {maximum:,}" if maximum else "of 1 or more"
        raise ConfigError(f"{name}={value!r} is not allowed. Give a whole number {limits}.")
    return value


def to_partitions(name: str, value: object) -> int:
    return to_count(name, value, maximum=256)


def _unknown(name: str, kind: type) -> ConfigError:
    known = kind.__annotations__
    if kind is WorkflowOptions and name in TaskOptions.__annotations__:
        remedy = " Put it on the tasks that the workflow enqueues."
    elif name in ("batch_size", "batch_wait"):
        remedy = " Only a subscription takes batches. Publish events, and handle them with @app.on."
    elif name == "key":
        remedy = " A subscription takes its key from @event(..., key=...)."
    elif "retr" in name:
        remedy = (
            " Give attempts=, which counts the first one too, and retry_on= to choose exceptions."
        )
    else:
        remedy = did_you_mean(name, known) or f" The options are {', '.join(known)}."
    subject = kind.__name__.removesuffix("Options").lower()
    return ConfigError(f"{name!r} is not an option of a {subject}.{remedy}")


def _to_recover(name: str, value: Any) -> Any:
    try:
        signature_of(value).bind("message", "error")
    except (TypeError, ValueError):
        raise ConfigError(
            f"{name}={value!r} is not allowed. Give a function that takes (message, error)."
        ) from None
    return value


def _to_start(name: str, value: object) -> float | None:
    if isinstance(value, datetime):
        return to_timestamp(name, value)
    if value not in ("now", "earliest"):
        raise ConfigError(f'{name}={value!r} is not allowed. Give "now", "earliest" or a datetime.')
    return 0.0 if value == "earliest" else None


def _to_once(name: str, value: object) -> bool | str:
    if not isinstance(value, bool | str | tuple | list):
        raise ConfigError(
            f"{name}={value!r} is not allowed. Give True, the name of a field, or a tuple of names."
        )
    return value if isinstance(value, bool) else join_fields(name, value)


def _to_exceptions(name: str, value: object) -> tuple[type[BaseException], ...]:
    kinds = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise ConfigError(
            f"{name}={value!r} is not allowed. Give a tuple of exception classes, such as"
            " (OSError,)."
        )
    return kinds


def _to_keep(name: str, value: object) -> float | None:
    if value is None or isinstance(value, bool):
        return DEFAULT_KEEP_RESULT if value else None
    return to_seconds(name, value, least=0.001)


def _to_rate(name: str, value: object) -> float:
    parts = re.fullmatch(
        r"\s*([0-9]+(?:\.[0-9]+)?)\s*/\s*([0-9.]*)\s*(ms|s|m|min|h|d)\s*", str(value)
    )
    if parts is None or not float(parts[1]):
        raise ConfigError(
            f'{name}={value!r} is not a rate. Give a count per time, such as "100/s", "30/m" or'
            ' "5/10s".'
        )
    return float(parts[1]) / to_seconds(name, (parts[2] or "1") + parts[3], least=0.001)


_Reader = Callable[[str, Any], Any]


def _one_of(*choices: object) -> _Reader:
    def read(name: str, value: object) -> object:
        if value not in choices:
            allowed = " or ".join(map(repr, choices))
            raise ConfigError(f"{name}={value!r} is not allowed. Give {allowed}.")
        return value

    return read


def _instance_of(kind: Any, remedy: str) -> _Reader:
    def read(name: str, value: object) -> object:
        if not isinstance(value, kind):
            raise ConfigError(f"{name}={value!r} is not allowed. Give {remedy}.")
        return value

    return read


def _optional(read: _Reader) -> _Reader:
    return lambda name, value: None if value is None else read(name, value)


to_priority = _one_of(*LEVELS)

_READERS: dict[str, _Reader] = {
    "attempts": _optional(to_count),
    "min_backoff": to_seconds,
    "max_backoff": to_seconds,
    "retry_on": _optional(_to_exceptions),
    "expires": _optional(lambda name, value: to_seconds(name, value, least=0.001)),
    "debounce": _optional(to_seconds),
    "priority": _optional(to_priority),
    "batch_size": _optional(lambda name, value: to_count(name, value, maximum=10_000)),
    "batch_wait": to_seconds,
    "every": lambda _, value: value,  # `to_schedule` checks it.
    "recover": _optional(_to_recover),
    "timeout": _optional(lambda name, value: to_seconds(name, value, least=0.001)),
    "ack": _one_of("after", "before"),
    "lease": lambda name, value: to_seconds(name, value, least=0.5),
    "concurrency": to_count,
    "prefetch": _optional(lambda name, value: to_count(name, value, maximum=65_535)),
    "prefetch_bytes": to_count,
    "partitions": to_partitions,
    "key": _optional(join_fields),
    "ordered": _one_of(True, False),
    "start": _to_start,
    "once": _to_once,
    "once_for": lambda name, value: to_seconds(name, value, least=0.001),
    "rate": _optional(_to_rate),
    "tenant": _optional(join_fields),
    "tenant_concurrency": _optional(to_count),
    "tenant_rate": _optional(_to_rate),
    "breaker": _optional(_instance_of(Breaker, "a Breaker(failures=..., cooldown=...)")),
    "isolate": _one_of(True, False),
    "max_depth": _optional(to_count),
    "when_full": _one_of("reject", "block"),
    "keep_result": _to_keep,
    "cron": _optional(_instance_of(str, 'text such as "30 9 * * MON-FRI"')),
    "timezone": _instance_of(str | tzinfo, 'a name such as "Europe/Paris"'),
}
