"""Matches what an operator types into a search box against a message. Case never matters."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum

from postroad.core.envelope import Envelope

_FIELD_AND_VALUE = re.compile(r"""["']?([^\s"'=:]+)["']?\s*(?:==?|:)\s*(\S.*?),?""", re.DOTALL)
_QUOTED = re.compile(r"""(["'])(.+)\1,?""", re.DOTALL)

_Field = tuple[str, str]
"""A value's path and text, such as (".customer.id", "42"). An array adds nothing to the path."""


class Match(IntEnum):
    """How well a message matches. A better match is greater, and only `NONE` is false."""

    NONE = 0
    PARTIAL = 1
    """The key, the payload or the error contains the text."""
    EXACT = 2
    """The id, the TID, the key or a field of the payload has just that value."""


class Search:
    """A search text: a value, a field with its value, or a piece of a payload's JSON.

    `42`, `order_id=42`, `customer.id: 42` and `"order_id": 42, "shop": "acme"` are all understood.
    """

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        self._folded = self.text.casefold()
        self._value = _unquoted(self.text)
        self._fields = _fields_named_in(self.text)

    @property
    def field_value(self) -> str | None:
        """The value as it was typed, if the text is one field with its value."""
        found = _FIELD_AND_VALUE.fullmatch(self.text)
        return found[2].strip("\"'") if found else None

    def match(self, envelope: Envelope, error: str = "") -> Match:
        """An empty search is a partial match for every message."""
        if not self.text:
            return Match.PARTIAL
        key = (envelope.key or "").casefold()
        labels = [(".id", envelope.id.casefold()), (".tid", envelope.tid.casefold()), (".key", key)]
        body = envelope.body.decode(errors="replace")
        folded = body.casefold()
        fields = labels + _fields_of(body) if self._may_be_in(folded) else labels
        is_value = any(value in (self._value, self._folded) for _, value in fields)
        if is_value or self._has_wanted(fields):
            return Match.EXACT
        texts = (folded, error.casefold(), *(value for _, value in fields[2:]))
        return Match.PARTIAL if any(self._folded in text for text in texts) else Match.NONE

    def _may_be_in(self, body: str) -> bool:
        """Rule most bodies out without parsing them. An escape could stand for any character."""
        if self._value in body or "\\" in body:
            return True
        return any(value in body for _, value in self._fields)

    def _has_wanted(self, fields: list[_Field]) -> bool:
        return bool(self._fields) and all(
            any(value == wanted and path.endswith(suffix) for path, value in fields)
            for suffix, wanted in self._fields
        )


def _fields_named_in(text: str) -> list[_Field]:
    as_object = text if text.startswith("{") else f"{{{text.rstrip(',')}}}"
    if fields := _fields_of(as_object):
        return fields
    found = _FIELD_AND_VALUE.fullmatch(text)
    return [(f".{found[1].casefold()}", _unquoted(found[2]))] if found else []


def _unquoted(text: str) -> str:
    quoted = _QUOTED.fullmatch(text)
    return (quoted[2] if quoted else _number(text)).casefold()


def _fields_of(document: str) -> list[_Field]:
    with suppress(ValueError, RecursionError):
        # Numbers stay text, so that a long id loses no digit.
        return list(_walk(json.loads(document, parse_int=str, parse_float=_number), ""))
    return []


def _walk(value: object, path: str) -> Iterator[_Field]:
    if isinstance(value, dict):
        for name, member in value.items():
            yield from _walk(member, f"{path}.{name.casefold()}")
    elif isinstance(value, list):
        for member in value:
            yield from _walk(member, path)
    else:
        yield path, (value if isinstance(value, str) else json.dumps(value)).casefold()


def _number(text: str) -> str:
    """Write 42.0 as 42, and leave any other text as it is."""
    whole = re.fullmatch(r"(-?[0-9]+)\.0+", text)
    return whole[1] if whole else text
