"""Events: facts that any app may subscribe to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from postroad.core.codec import Codec, field_names, is_pydantic
from postroad.core.durations import Duration, to_seconds
from postroad.core.errors import ConfigError, did_you_mean
from postroad.core.names import check_name
from postroad.core.options import to_partitions
from postroad.core.specs import DEFAULT_PARTITIONS, EventSpec

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class EventType:
    """What `@event` knows about a class."""

    spec: EventSpec
    codec: Codec
    key_attribute: str | None
    cls: type


def event(
    name: str,
    *,
    key: str | None = None,
    topic: str | None = None,
    retention: Duration = "7d",
    partitions: int = DEFAULT_PARTITIONS,
) -> Callable[[type[T]], type[T]]:
    """Make a dataclass, msgspec Struct, attrs class or pydantic model an event.

    Events whose `key` field is equal are handled in order. Events that share a `topic` share one
    log and one order. The log keeps them for `retention`.
    """
    if isinstance(name, type):
        raise ConfigError(f'@event on {name.__name__} needs a name, as in @event("order.created").')
    check_name("an event", name)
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
        keyed = msgspec.structs.replace(spec, key=key and name_in_json(cls, "key", key))
        cls.__postroad_event__ = EventType(keyed, Codec(name, cls), key, cls)  # type: ignore[attr-defined]
        return cls

    return declare


def event_type_of(cls: object) -> EventType:
    # Not inherited: a subclass would silently lose its own fields on the way.
    contract: EventType | None = getattr(cls, "__dict__", {}).get("__postroad_event__")
    if contract is None:
        raise ConfigError(
            f"{getattr(cls, '__name__', cls)!r} is not an event class."
            ' Decorate a dataclass with @event("model.verbed") and use that.'
        )
    return contract


def name_in_json(cls: type[Any], option: str, field: str) -> str:
    """What the body calls the field that an option names."""
    fields = field_names(cls) or []
    if field not in fields:
        raise ConfigError(
            f"{option}={field!r} is not a field of {cls.__name__}, which has {', '.join(fields)}."
            + did_you_mean(str(field), fields)
        )
    if is_pydantic(cls):
        return cls.model_fields[field].serialization_alias or field
    if issubclass(cls, msgspec.Struct):
        return cls.__struct_encode_fields__[cls.__struct_fields__.index(field)]
    return field
