"""The headers that users add with `@app.headers`, and read as `current().headers`."""

import inspect
from collections.abc import Callable, Iterable, Mapping

from postroad.core.codec.signatures import signature_of
from postroad.core.errors import ConfigError, InvalidPayload
from postroad.core.text import brief

HeadersFunction = Callable[[], Mapping[str, str]]

PREFIX = "app-header-"
"""Keeps users' headers apart from all others. It cannot begin with "postroad-" or "x-", because
workers on RabbitMQ and Kafka do not carry those over to a retry."""
MAX_BYTES = 8 * 2**10
_MAX_COUNT = 256
"""Each header also costs its prefix and a broker's framing, which `MAX_BYTES` does not count."""
_MAX_NAME_BYTES = 100
"""AMQP allows 128 for a name with its prefix."""


def check_function(function: HeadersFunction) -> HeadersFunction:
    is_plain = callable(function) and not (
        inspect.iscoroutinefunction(function)
        or inspect.isgeneratorfunction(function)
        or inspect.isasyncgenfunction(function)
    )
    if is_plain and _takes_no_arguments(function):
        return function
    raise ConfigError(
        f"{getattr(function, '__name__', brief(function))} cannot be used with @app.headers. Give"
        " a plain `def` function without parameters that returns a dict[str, str]."
    )


def collect(functions: Iterable[HeadersFunction], inherited: Mapping[str, str]) -> dict[str, str]:
    """Call the functions, and return their headers as they travel. A later value of a name wins."""
    headers = dict(inherited)
    for function in functions:
        name = getattr(function, "__name__", "it")
        headers |= checked(f"The @app.headers function {name} returned", function())
    return to_wire(headers)


def to_wire(headers: Mapping[str, str]) -> dict[str, str]:
    sizes = {name: len(name.encode()) + len(value.encode()) for name, value in headers.items()}
    if (size := sum(sizes.values())) > MAX_BYTES:
        raise InvalidPayload(
            f"The headers from @app.headers are {size:,} bytes, over the limit of {MAX_BYTES:,}"
            f" (8 KiB). The largest is {max(sizes, key=sizes.__getitem__)!r}. Send an id in its"
            " place, or put the data in the payload."
        )
    if len(headers) > _MAX_COUNT:
        raise InvalidPayload(
            f"There are {len(headers):,} headers from @app.headers, over the limit of {_MAX_COUNT}."
            " Put the data in the payload."
        )
    return {PREFIX + name: value for name, value in headers.items()}


def from_wire(headers: Mapping[str, str] | None) -> dict[str, str]:
    """The user's own headers among those of a message, without their prefix."""
    items = (headers or {}).items()
    return {name.removeprefix(PREFIX): value for name, value in items if name.startswith(PREFIX)}


def strip(headers: Mapping[str, str] | None) -> dict[str, str]:
    """A message's headers, except the user's own."""
    return {name: value for name, value in (headers or {}).items() if not name.startswith(PREFIX)}


def _takes_no_arguments(function: HeadersFunction) -> bool:
    try:
        signature_of(function).bind()
    except TypeError:
        return False
    return True


def checked(where: str, returned: object) -> dict[str, str]:
    """Errors begin with `where`. They show no value, since a header may hold credentials."""
    if not isinstance(returned, Mapping):
        raise InvalidPayload(
            f"{where} {type(returned).__name__}. Return a dict[str, str], or {{}} for no headers."
        )
    headers = {}
    for name, value in returned.items():
        if not (
            isinstance(name, str)
            and name.isprintable()
            and 0 < len(name.encode()) <= _MAX_NAME_BYTES
        ):
            raise InvalidPayload(
                f"{where} the name {brief(name)}. Give a str of 1 to {_MAX_NAME_BYTES} bytes"
                " without control characters."
            )
        if not isinstance(value, str):
            raise InvalidPayload(
                f"{where} {type(value).__name__} for {name!r}, but a header is a str. Convert it"
                " with str(), or leave it out."
            )
        try:
            # Going through bytes also turns a subclass of str, such as an enum, into plain text.
            headers[name.encode().decode()] = value.encode().decode()
        except UnicodeEncodeError:
            raise InvalidPayload(
                f"{where} a lone surrogate in {name!r}, which UTF-8 cannot encode. Remove it."
            ) from None
    return headers
