"""Checking that a subscription's function takes a list if, and only if, it has `batch_size`."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

from postroad.core.codec import signatures
from postroad.core.codec.hints import class_of, is_union, unwrap
from postroad.core.errors import ConfigError


def check_parameter(
    queue: str, function: Callable[..., Any], events: Sequence[type], batch_size: int | None
) -> None:
    """Raise if the annotation shows that the function expects something other than it will get."""
    parameter = next(iter(signatures.signature_of(function).parameters.values()))
    try:
        choices = _choices(signatures.resolve(function, parameter))
    except Exception:  # The annotation may use a name that only type checkers import.
        return
    names = " | ".join(event.__name__ for event in events)
    takes = f"The handler of {queue} takes {parameter}"
    if batch_size is None:
        if all(class_of(each) is list and _items(each) == {*events} for each in choices):
            raise ConfigError(
                f"{takes}, but is called with one event. Add batch_size= to get a list, or"
                f" annotate it as {names}."
            )
    elif not any(_accepts_list(each, events) for each in choices):
        raise ConfigError(
            f"{takes}, but with batch_size= it is called with a list of events. Annotate it as"
            f" list[{names}]."
        )


def _accepts_list(annotation: Any, events: Sequence[type]) -> bool:
    return _accepts(annotation, list) and all(
        any(_accepts(item, event) for item in _items(annotation)) for event in events
    )


def _accepts(annotation: Any, cls: type) -> bool:
    try:
        return annotation is Any or issubclass(cls, class_of(annotation))
    except TypeError:  # Only a type checker can tell, as for a protocol.
        return True


def _items(annotation: Any) -> set[Any]:
    """The types that the items of a container may have."""
    return {class_of(each) for each in _choices((get_args(annotation) or [Any])[0])}


def _choices(annotation: Any) -> list[Any]:
    """The members of a union, or else the one type."""
    annotation = unwrap(annotation)
    if not is_union(annotation):
        return [annotation]
    return [choice for member in get_args(annotation) for choice in _choices(member)]
