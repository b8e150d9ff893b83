"""Choosing the member of a union that a JSON value stands for.

Usually only one member is written as that JSON. Where several are, as with `str | Path`, the
sender names its member in a header, so that the body stays plain JSON.
"""

import dataclasses
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any, Literal, get_args, get_origin

import msgspec

from postroad.core.codec.encoding import encode
from postroad.core.codec.hints import class_of, is_subclass, label, record_fields, unwrap
from postroad.core.codec.sizes import walk
from postroad.core.envelope import MAX_HEADER_BYTES

Decode = Callable[[bytes], Any]

MEMBERS_HEADER = "unionmembers"
"""The header that names the member for each value whose member is not the first that fits."""

_decode_header = msgspec.json.Decoder(dict[str, str]).decode


@dataclasses.dataclass
class _Choices:
    """The members to choose during one call of a decoder."""

    names: dict[str, str] = dataclasses.field(default_factory=dict)
    """The name of a member, by the checksum of the JSON value."""
    sent: set[tuple[type, bytes]] = dataclasses.field(default_factory=set)
    """The class and the JSON of each value in the payload. Only the sender knows these."""

    def choose(self, text: bytes, candidates: dict[str, Any]) -> Any:
        checksum = f"{zlib.crc32(text):x}"
        first, *others = candidates
        for name in others if self.sent else ():
            if (type(candidates[name]), encode(candidates[name])) in self.sent:
                self.names[checksum] = name
        return candidates.get(self.names.get(checksum, first), candidates[first])


# msgspec passes no context to its hooks.
_choices: ContextVar[_Choices | None] = ContextVar("union_choices", default=None)


def members_header(decode: Decode, body: bytes, payload: Any) -> str | None:
    """The value of `MEMBERS_HEADER` for a payload. None if it needs none, or it is too long."""
    with _using(_Choices(sent={(type(each), encode(each)) for each in walk(payload)})) as choices:
        decode(body)
    header = msgspec.json.encode(choices.names)
    return header.decode() if choices.names and len(header) <= MAX_HEADER_BYTES else None


def decode_with_header(decode: Decode, body: bytes, header: str) -> Any:
    with _using(_Choices()) as choices:
        with suppress(ValueError):
            choices.names = _decode_header(header)
        return decode(body)


@contextmanager
def _using(choices: _Choices) -> Iterator[_Choices]:
    token = _choices.set(choices)
    try:
        yield choices
    finally:
        _choices.reset(token)


def union_converter(members: list[tuple[Any, Decode]]) -> Callable[[Any], Any]:
    """Decodes parsed JSON as a member that is written as the same JSON, or else the closest."""
    # The declared order cannot be used: `typing` caches `A | B` and `B | A` as one type, so it
    # may differ between the sender and the worker.
    ordered = sorted(members, key=lambda pair: (_rank(pair[0]), label(pair[0])))
    options = [(label(member), _tags(member), decode) for member, decode in ordered]

    def convert(value: Any) -> Any:
        text, choices = msgspec.json.encode(value), _choices.get()
        exact: dict[str, Any] = {}
        inexact, errors = [], []
        for name, tags, decode in options:
            try:
                _check_tags(tags, value)
                candidate = decode(text)
            except ValueError as error:
                errors.append(f"as {name}, {error}")
                continue
            written = _as_written(candidate)
            if written != value or type(written) is not type(value):
                inexact.append((_distance(value, written), candidate))
            elif choices is None:
                return candidate
            else:
                exact.setdefault(name, candidate)
        if choices and exact:
            return choices.choose(text, exact)
        if not inexact:
            raise ValueError(f"Expected a member of the union ({'; '.join(errors)})")
        return min(inexact, key=lambda pair: pair[0])[1]

    return convert


def _rank(member: Any) -> int:
    """Specific types are tried first, then plain JSON, then types that would take any text."""
    cls = class_of(unwrap(member))
    if cls in (str, dict, Mapping, list, object):
        return 1
    return 2 if is_subclass(cls, (str, bytes, PurePath, os.PathLike)) else 0


def _as_written(candidate: Any) -> Any:
    written = msgspec.json.decode(encode(candidate))
    if dataclasses.is_dataclass(candidate):
        # msgspec does not write the defaults that it has filled in itself.
        return {each.name: None for each in dataclasses.fields(candidate)} | written
    return written


def _distance(given: Any, written: Any) -> tuple[int, ...]:
    """How many of the given fields a member ignores, and how many it fills with defaults."""
    if isinstance(given, dict) and isinstance(written, dict):
        return len(given.keys() - written), len(written.keys() - given)
    return ()


def _tags(member: Any) -> dict[str, Any]:
    """The JSON values that each `Literal` field of a record allows."""
    member = unwrap(member)
    if is_subclass(class_of(member), msgspec.Struct):
        return {}  # Its fields may have other names in JSON, and it has a tag of its own.
    return {
        each.name: msgspec.to_builtins(get_args(each.annotation))
        for each in record_fields(member) or ()
        if get_origin(each.annotation) is Literal
    }


def _check_tags(tags: dict[str, Any], value: Any) -> None:
    # Decoding each member in full would take exponential time for a union that contains itself.
    for name, allowed in tags.items():
        if isinstance(value, dict) and name in value and value[name] not in allowed:
            raise ValueError(f"`{name}` cannot be {value[name]!r}")
