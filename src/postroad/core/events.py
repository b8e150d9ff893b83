"""Events: facts that any app may subscribe to."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

import msgspec

from postroad.core.codec import Codec
from postroad.core.codec.hints import (
    field_names,
    is_pydantic,
    is_union,
    label,
    record_fields,
    unwrap,
)
from postroad.core.codec.models import path_in_json
from postroad.core.durations import Duration, to_seconds
from postroad.core.errors import ConfigError, did_you_mean
from postroad.core.fields import Fields, join_fields, split_fields
from postroad.core.names import check_name
from postroad.core.options import to_partitions
from postroad.core.specs import DEFAULT_PARTITIONS, EventSpec

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class EventType:
    """What `@event` records about a class."""

    spec: EventSpec
    codec: Codec
    key_attribute: str | None
    """The key field's name in Python. `spec.key` is its name in JSON."""
    cls: type
    tid_attribute: str | None
    """The name in Python of the field that gets the TID."""

    def with_tid(self, event: Any, tid: str) -> Any:
        """The event with its TID field set. It is a copy, as the caller's object may be shared."""
        if self.tid_attribute is None:
            return event
        if is_pydantic(self.cls):
            return event.model_copy(update={self.tid_attribute: tid})
        sent = copy.copy(event)
        is_struct = isinstance(event, msgspec.Struct)
        assign = msgspec.structs.force_setattr if is_struct else object.__setattr__
        assign(sent, self.tid_attribute, tid)
        return sent


def event(
    name: str,
    *,
    key: Fields | None = None,
    topic: str | None = None,
    retention: Duration = "7d",
    partitions: int = DEFAULT_PARTITIONS,
    tid: str | None = None,
) -> Callable[[type[T]], type[T]]:
    """Declare a class as an event that any app can publish and subscribe to.

    The class is a dataclass, msgspec Struct, attrs class or pydantic model. Put this decorator
    above `@dataclass`:

        @event("order.created", key="order_id")
        @dataclass
        class OrderCreated:
            order_id: int

    Args:
        name: The event's name on the broker, such as `"order.created"`.
        key: The field to order by, or a tuple of them. Each subscription handles the events that
            have the same values there one at a time, in the order in which they were published.
        topic: The log that stores the event. Events on one topic share one order. The default
            is `name`.
        retention: How long the log keeps an event for replays and new subscriptions: seconds, a
            `timedelta`, or text such as `"7d"`. On Kafka, the event is then also deleted for
            subscriptions that have not handled it.
        partitions: How many partitions the topic has on Kafka: 16 by default, and at most 256.
            This limits how many workers one subscription can keep busy there.
        tid: A `str` field that is set to the flow's TID in each event that is published, for
            consumers that read the TID from the body, such as Ponos.

    Raises:
        ValueError: A name or option is invalid, or a field's type can never be sent as JSON.
    """
    if isinstance(name, type):
        raise ConfigError(f'@event on {name.__name__} needs a name, as in @event("order.created").')
    check_name("an event", name)
    fields = None if key is None else join_fields("key", key)
    spec = EventSpec(
        name,
        topic=name if topic is None else check_name("a topic", topic),
        retention=to_seconds("retention", retention, least=1),
        partitions=to_partitions("partitions", partitions),
    )

    def declare(cls: type[T]) -> type[T]:
        if field_names(cls) is None:
            raise ConfigError(
                f"{cls.__name__} is not a dataclass, msgspec Struct, attrs class or pydantic model."
                " Make it one, with @event above @dataclass."
            )
        keyed = msgspec.structs.replace(spec, key=fields and names_in_json(cls, "key", fields))
        codec = Codec(name, cls)
        codec.check_declaration()
        if tid is not None:
            _check_tid_field(cls, tid)
        cls.__postroad_event__ = EventType(keyed, codec, fields, cls, tid)  # type: ignore[attr-defined]
        return cls

    return declare


def event_type_of(cls: object) -> EventType:
    """What `@event` recorded about a class. Raises `ConfigError` if it is not an event class."""
    # A subclass does not inherit the declaration, because its own fields would be lost.
    event_type: EventType | None = getattr(cls, "__dict__", {}).get("__postroad_event__")
    if event_type is None:
        raise ConfigError(
            f"{getattr(cls, '__name__', cls)!r} is not an event class."
            ' Decorate a dataclass with @event("model.verbed") and use that.'
        )
    return event_type


def names_in_json(cls: type[Any], option: str, fields: str) -> str:
    return join_fields(option, [name_in_json(cls, option, name) for name in split_fields(fields)])


def name_in_json(cls: type[Any], option: str, field: str) -> str:
    """The name in JSON of the field that the option `key`, `once` or `tid` names."""
    fields = field_names(cls) or ()
    if field not in fields:
        raise ConfigError(
            f"{option}={field!r} is not a field of {cls.__name__}, which has {', '.join(fields)}."
            + did_you_mean(str(field), fields)
        )
    if is_pydantic(cls):
        return str(path_in_json(cls, field)[0])
    if issubclass(cls, msgspec.Struct):
        return cls.__struct_encode_fields__[cls.__struct_fields__.index(field)]
    return field


def _check_tid_field(cls: type[Any], field: str) -> None:
    name_in_json(cls, "tid", field)
    try:
        if is_pydantic(cls):
            annotation = cls.model_fields[field].annotation
        else:
            annotation = next(f.annotation for f in record_fields(cls) or () if f.name == field)
        annotation = unwrap(annotation)
    except (NameError, AttributeError):
        return  # The class names a type that is defined later. Each publish checks the value.
    members = get_args(annotation) if is_union(annotation) else [annotation]
    if not any(unwrap(member) in (str, Any, object) for member in members):
        raise ConfigError(
            f"tid={field!r} names a field of {cls.__name__} that holds {label(annotation)}, but a"
            f' TID is any text. Declare it as `{field}: str = ""`.'
        )
