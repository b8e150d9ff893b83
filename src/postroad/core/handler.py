"""A user's function, with the queue that feeds it and the way to call it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from postroad.core.batches import check_parameter
from postroad.core.blob_refs import digest_of_fields
from postroad.core.codec import ArgumentsCodec, ReturnCodec, signatures
from postroad.core.envelope import NOT_BEFORE, SCHEDULE, Envelope, ready_at
from postroad.core.errors import ConfigError, InvalidMessage, did_you_mean
from postroad.core.events import EventType, names_in_json
from postroad.core.fields import key_of, split_fields, to_key_value
from postroad.core.message import Once
from postroad.core.names import check_name
from postroad.core.options import DEFAULT_KEEP_RESULT, Options
from postroad.core.results.record import RUN_HEADER, SEND_HEADER, Send, record_name
from postroad.core.schedule import TICK_ID_PREFIX, IntervalSchedule
from postroad.core.specs import QueueSpec, SkipRules
from postroad.core.tenants import TENANT, stated_tenant, tenant_in_body, tenant_of_call

_TICK_RETENTION = 86_400
"""For how many seconds a finished cron tick is remembered, so that it does not run twice."""


def send_in(queue: str, envelope: Envelope) -> Send:
    """Describe a send from its envelope alone. `TaskHandler.send_of` adds the task's options."""
    headers = envelope.headers or {}
    # Each cron tick is one send, however often it is sent. Other producers give no token.
    token = headers.get(SEND_HEADER) or (
        envelope.id if envelope.id.startswith(TICK_ID_PREFIX) else f"{envelope.published_at:.3f}"
    )
    run = headers.get(RUN_HEADER, "")
    return Send(
        record_name(queue, envelope.id),
        queue,
        envelope.id,
        token,
        envelope.published_at,
        DEFAULT_KEEP_RESULT,
        delay=max(ready_at(envelope) - time.time(), 0) if NOT_BEFORE in headers else 0,
        run=int(run) if run.isascii() and run.isdecimal() else 0,
    )


def once_name(queue: str, message_id: str, name: str, field: str | None, value: str | None) -> str:
    """The name of a message's `once` record, given the value of its `once` field, if any."""
    # The event's name is included. Otherwise order.cancelled would count as a duplicate of
    # order.created for the same order.
    return f"{queue} {name}.{field} {value}" if value else f"{queue} id {message_id}"


class Handler(ABC):
    """What a worker needs to run a task or a subscription: its queue, options and function."""

    def __init__(self, function: Callable[..., Any], spec: QueueSpec, options: Options) -> None:
        check_name("a queue", spec.name)
        if signatures.is_generator(function):
            raise ConfigError(
                f"The handler of {spec.name} is a generator, so calling it would run nothing."
                " Remove its yield."
            )
        self.function = function
        self.spec = spec
        self.options = options
        self.is_async = signatures.is_async(function)
        self._once_fields: dict[str, str] = {}
        """For each name of task or event, the JSON field that identifies duplicates."""

    def once(self, envelope: Envelope) -> Once | None:
        """The name under which the store records this message as done. None if it needs no record.

        The name holds the value of the `once` field if there is one, and otherwise the message id.
        Cron ticks are deduplicated even without `once`.
        """
        queue, options = self.spec.name, self.options
        if not options.once:
            is_scheduled = options.schedule or SCHEDULE in (envelope.headers or ())
            is_tick = is_scheduled and envelope.id.startswith(TICK_ID_PREFIX)
            return Once(f"{queue} id {envelope.id}", _TICK_RETENTION) if is_tick else None
        name, value = self.name_of(envelope), self.once_value(envelope)
        record = once_name(queue, envelope.id, name, self._once_fields.get(name), value)
        return Once(record, options.once_for, value)

    def skip_rules(self) -> SkipRules | None:
        """None if the handler has neither `once` nor `expires`."""
        rules = SkipRules(self._once_fields if self.options.once else None, self.options.expires)
        return None if rules == SkipRules() else rules

    def once_value(self, envelope: Envelope) -> str | None:
        """The value of the message's `once` field as text. None if there is no such field."""
        field = self._once_fields.get(self.name_of(envelope))
        return field and digest_of_fields(envelope.body, split_fields(field))

    def needs_store_for(self) -> str | None:
        """The name of an option of this handler that needs a store, if it has one."""
        options = self.options
        uses = {
            "once": options.once,
            "rate": options.rate,
            "tenant_concurrency": options.tenant_concurrency,
            "tenant_rate": options.tenant_rate,
            "every" if isinstance(options.schedule, IntervalSchedule) else "cron": options.schedule,
            "keep_result": options.keep_result,
            "debounce": options.debounce is not None,
        }
        return next((option for option, value in uses.items() if value), None)

    @abstractmethod
    def name_of(self, envelope: Envelope) -> str:
        """The name of the task or event, which a producer other than Postroad may leave out."""

    @abstractmethod
    def tenant_of(self, envelope: Envelope) -> str:
        """The name of the message's tenant, if the handler has `tenant`. This never raises."""

    @abstractmethod
    def check(self) -> None:
        """Raise if the payload's annotations cannot be used."""

    @abstractmethod
    def decode(self, envelope: Envelope, body: bytes) -> Any:
        """The payload in a body. Raises `InvalidMessage` if the handler cannot take it."""

    @abstractmethod
    def call(self, payload: Any) -> Any:
        """Call the function with a decoded payload."""


class TaskHandler(Handler):
    """The handler of a task. Its payload is a dict of the function's arguments."""

    def __init__(self, app: str, name: str, function: Callable[..., Any], options: Options) -> None:
        queue = f"{app}.{check_name('a task', name)}"
        key = options.key
        # To debounce a key, a worker must receive its later messages while the first one waits.
        # So the queue is unordered, and `DebounceGate` runs one message of a key at a time.
        is_ordered = key is not None and options.debounce is None
        spec = QueueSpec(
            queue,
            key=key,
            ordered=is_ordered,
            partitions=options.partitions,
            tenant=options.tenant,
            priority=options.priority,
        )
        super().__init__(function, spec, options)
        if signatures.is_unbound_method(function):
            raise ConfigError(
                f"The task {queue} is the method {function.__qualname__}, but a worker"
                " has no instance or class to call it on. Use a function or a static method, or"
                " declare the method of one instance, as in app.task(mailer.send)."
            )
        self.name = name
        self.codec = ArgumentsCodec(queue, function)
        self.codec.check_declaration()
        names = sorted(self.codec.names)
        for option, fields in (("key", key), ("once", options.once), ("tenant", options.tenant)):
            for field in split_fields(fields) if isinstance(fields, str) else ():
                if field not in names:
                    raise ConfigError(
                        f"{option}={field!r} is not a parameter of {queue}, which takes"
                        f" {', '.join(names) or 'none'}.{did_you_mean(field, names)}"
                    )
        if options.schedule and self.codec.required:
            raise ConfigError(
                f"{queue} has a schedule, but a tick has no value for"
                f" {min(self.codec.required)}. Give every parameter a default."
            )
        self._once_fields = {name: options.once} if isinstance(options.once, str) else {}
        self.result_codec = ReturnCodec(f"the result of {queue}", function)
        if options.keep_result:
            self.result_codec.check_declaration()

    def key_of(self, arguments: dict[str, Any]) -> str | None:
        """The key of a call with these arguments."""
        fields, defaults = self.spec.key, self.codec.defaults
        return fields and key_of(
            fields, lambda name: to_key_value(arguments.get(name, defaults.get(name)))
        )

    def tenant_header(self, arguments: dict[str, Any]) -> dict[str, str]:
        """The header that names the tenant of a call with these arguments, if it has one."""
        fields = self.options.tenant
        return {TENANT: tenant_of_call(fields, arguments, self.codec.defaults)} if fields else {}

    def tenant_of(self, envelope: Envelope) -> str:
        if (stated := stated_tenant(envelope)) is not None:
            return stated
        return tenant_in_body(self.options.tenant or "", envelope.body, self.codec.defaults)

    def send_of(
        self, envelope: Envelope, expiry: float | None, default_keep: float = DEFAULT_KEEP_RESULT
    ) -> Send:
        """Describe a message for its record. `expiry` is the broker's, from `Features`."""
        options, once = self.options, self.once(envelope) if self.options.once else None
        return replace(
            send_in(self.spec.name, envelope),
            keep=options.keep_result or default_keep,
            expiry=expiry,
            once=once and once.name,
            once_for=options.once_for,
            is_workflow=self.options.is_workflow,
        )

    def name_of(self, envelope: Envelope) -> str:
        return self.name

    def check(self) -> None:
        self.codec.check()
        if self.options.keep_result:
            self.result_codec.check()

    def decode(self, envelope: Envelope, body: bytes) -> Any:
        envelope.name = envelope.name or self.name
        arguments = self.codec.decode(body, envelope.headers)
        return self.codec.defaults | arguments if self.codec.defaults else arguments

    def call(self, payload: Any) -> Any:
        if injected := self.codec.injected:
            # Passing a default would override what a decorator supplies, or collide with it.
            defaults = self.codec.defaults
            payload = {
                name: value
                for name, value in payload.items()
                if name not in injected or value is not defaults.get(name, ...)
            }
        return self.function(**payload)


class WorkflowHandler(TaskHandler):
    """The handler of a workflow. Each of its messages is one run of the function."""

    def __init__(self, app: str, name: str, function: Callable[..., Any], options: Options) -> None:
        super().__init__(app, name, function, options)
        if self.is_async:
            raise ConfigError(
                f"The workflow {self.spec.name} is async, but a workflow only enqueues and waits."
                " Make it a plain def, and put the async work in tasks."
            )
        if not options.keep_result:
            raise ConfigError(
                f"The workflow {self.spec.name} needs its record, so keep_result cannot be turned"
                ' off. Give a short time, such as keep_result="1m".'
            )


class EventHandler(Handler):
    """The handler of a subscription. Its payload is an instance of one of its event classes."""

    def __init__(
        self,
        queue: str,
        event_types: Sequence[EventType],
        function: Callable[..., Any],
        options: Options,
    ) -> None:
        events = tuple(event_type.spec for event_type in event_types)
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
            tenant=options.tenant,
        )
        if options.ack == "before" and spec.ordered:
            raise ConfigError(
                f'{spec.name} has a key and ack="before", but order needs the ack after the'
                " handler. Pass ordered=False, or remove ack."
            )
        super().__init__(function, spec, options)
        signature = signatures.signature_of(function)
        if not signatures.takes_one_argument(function):
            raise ConfigError(
                f"The handler of {queue} takes {signature}, but is called with"
                f" the {'list of events' if options.batch_size else 'event'} alone."
                " Give it one parameter."
            )
        check_parameter(queue, function, [each.cls for each in event_types], options.batch_size)
        self.event_types = event_types
        self._codecs = {each.spec.name: each.codec for each in event_types}
        if isinstance(once := options.once, str):
            self._once_fields = {
                each.spec.name: names_in_json(each.cls, "once", once) for each in event_types
            }
        self._tenant_fields = {
            each.spec.name: names_in_json(each.cls, "tenant", options.tenant)
            for each in event_types
            if options.tenant
        }

    def tenant_of(self, envelope: Envelope) -> str:
        fields = self._tenant_fields.get(self.name_of(envelope))
        return tenant_in_body(fields, envelope.body, {}) if fields else ""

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
        return self._codecs[envelope.name].decode(body, envelope.headers)

    def call(self, payload: Any) -> Any:
        return self.function(payload)
