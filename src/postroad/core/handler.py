"""A user's function, with the queue that feeds it and the way to call it."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from postroad.core.blob_refs import digest_of
from postroad.core.codec import ArgumentsCodec, to_json_value
from postroad.core.envelope import Envelope, to_key
from postroad.core.errors import ConfigError, InvalidMessage, did_you_mean
from postroad.core.events import EventType, name_in_json
from postroad.core.message import Once
from postroad.core.names import check_name
from postroad.core.options import Options
from postroad.core.schedule import TICK_ID_PREFIX
from postroad.core.specs import QueueSpec

_TICKS_KEPT = 86_400


class Handler(ABC):
    def __init__(self, function: Callable[..., Any], spec: QueueSpec, options: Options) -> None:
        check_name("a queue", spec.name)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(
                f"The handler of {spec.name} is a generator, so calling it would run nothing."
                " Remove its yield."
            )
        if options.ack == "before" and spec.ordered:
            remedy = "Pass ordered=False" if spec.events else "Remove key"
            raise ConfigError(
                f'{spec.name} has a key and ack="before", but order needs the ack after the'
                f" handler. {remedy}, or remove ack."
            )
        self.function = function
        self.spec = spec
        self.options = options
        self.is_async = inspect.iscoroutinefunction(function)
        self.may_deduplicate = bool(options.once or (options.schedule and options.ack == "after"))
        self._once_fields: dict[str, str] = {}
        """For each name of task or event, the field that tells its duplicates."""

    def once(self, envelope: Envelope) -> Once | None:
        """What makes two messages the same work: the field if it has a value, or else the id."""
        queue, options = self.spec.name, self.options
        if not options.once:
            is_tick = envelope.id.startswith(TICK_ID_PREFIX)
            return Once(f"{queue} id {envelope.id}", _TICKS_KEPT) if is_tick else None
        name = self.name_of(envelope)
        field = self._once_fields.get(name)
        value = field and digest_of(envelope.body, field)
        # With the event's name, or an order's cancellation would be a duplicate of its creation.
        what = f"id {envelope.id}" if not value else f"{name}.{field} {value}"
        return Once(f"{queue} {what}", options.once_for)

    def needs_store_for(self) -> str | None:
        options = self.options
        uses = {"once": options.once, "rate": options.rate, "cron": options.schedule}
        return next((option for option, value in uses.items() if value), None)

    @abstractmethod
    def name_of(self, envelope: Envelope) -> str:
        """The name of the task or event, which a foreign producer may have left out."""

    @abstractmethod
    def check(self) -> None:
        """Raise if the payload's annotations cannot be used."""

    @abstractmethod
    def decode(self, envelope: Envelope, body: bytes) -> Any:
        """The payload, or `InvalidMessage`."""

    @abstractmethod
    def call(self, payload: Any) -> Any: ...


class TaskHandler(Handler):
    def __init__(self, app: str, name: str, function: Callable[..., Any], options: Options) -> None:
        queue = f"{app}.{check_name('a task', name)}"
        key = options.key
        spec = QueueSpec(queue, key=key, ordered=key is not None, partitions=options.partitions)
        super().__init__(function, spec, options)
        self.name = name
        self.codec = ArgumentsCodec(queue, function)
        names = sorted(filter(None, self.codec.names))
        for option, field in (("key", key), ("once", options.once)):
            if isinstance(field, str) and field not in names:
                raise ConfigError(
                    f"{option}={field!r} is not a parameter of {queue}, which takes"
                    f" {', '.join(names) or 'none'}.{did_you_mean(field, names)}"
                )
        if options.schedule and (missing := self.codec.names - self.codec.defaults.keys()):
            raise ConfigError(
                f"{queue} has a cron schedule, but a tick has no value for"
                f" {min(map(str, missing))}. Give every parameter a default."
            )
        self._once_fields = {name: options.once} if isinstance(options.once, str) else {}

    @property
    def default_key(self) -> str | None:
        key = self.spec.key
        return key and to_key(key, to_json_value(self.codec.defaults.get(key)))

    def name_of(self, envelope: Envelope) -> str:
        return self.name

    def check(self) -> None:
        self.codec.check()

    def decode(self, envelope: Envelope, body: bytes) -> Any:
        envelope.name = envelope.name or self.name
        arguments = self.codec.decode(body)
        return self.codec.defaults | arguments if self.codec.defaults else arguments

    def call(self, payload: Any) -> Any:
        return self.function(**payload)


class EventHandler(Handler):
    def __init__(
        self,
        queue: str,
        contracts: Sequence[EventType],
        function: Callable[..., Any],
        options: Options,
    ) -> None:
        events = tuple(contract.spec for contract in contracts)
        if len({event.topic for event in events}) > 1:
            topics = ", ".join(f"{event.name} is on {event.topic!r}" for event in events)
            raise ConfigError(
                f"The events of {queue} must share a topic to share an order, but {topics}."
                " Give them the same @event(..., topic=...)."
            )
        keyed = any(event.key for event in events)
        if options.ordered and not keyed:
            raise ConfigError(
                f"{queue} has ordered=True, but {events[0].name} has no key to order by."
                " Give it one with @event(..., key=...)."
            )
        spec = QueueSpec(
            queue,
            events,
            ordered=keyed and options.ordered is not False,
            partitions=options.partitions,
            start=options.start,
        )
        super().__init__(function, spec, options)
        try:
            inspect.signature(function).bind("event")
        except TypeError:
            raise ConfigError(
                f"The handler of {queue} takes {inspect.signature(function)}, but is called with"
                " the event alone. Give it one parameter."
            ) from None
        self.contracts = contracts
        self._codecs = {contract.spec.name: contract.codec for contract in contracts}
        if isinstance(once := options.once, str):
            self._once_fields = {c.spec.name: name_in_json(c.cls, "once", once) for c in contracts}

    def name_of(self, envelope: Envelope) -> str:
        return envelope.name or (next(iter(self._codecs)) if len(self._codecs) == 1 else "")

    def check(self) -> None:
        for codec in self._codecs.values():
            codec.check()

    def decode(self, envelope: Envelope, body: bytes) -> Any:
        envelope.name = self.name_of(envelope)
        if envelope.name not in self._codecs:
            raise InvalidMessage(
                f"{self.spec.name} handles {', '.join(self._codecs)}, not {envelope.name!r}."
                " Redrive this once a worker that handles it is deployed."
            )
        return self._codecs[envelope.name].decode(body)

    def call(self, payload: Any) -> Any:
        return self.function(payload)
