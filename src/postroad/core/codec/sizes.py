"""Measuring a payload before it is encoded.

A list that holds one large string many times is small in memory and huge as JSON. The encoder
has no size limit, and crashes the process if memory runs out, so it must not see such a payload.
"""

import dataclasses
import inspect
import math
from collections import UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, date, datetime
from decimal import Decimal
from operator import countOf
from typing import Any, get_args
from uuid import UUID

import msgspec

from postroad.core.codec.hints import class_of, field_names, is_subclass, is_union, record_fields
from postroad.core.envelope import MAX_BODY_BYTES

Measure = Callable[[Any], int]

_ITEM_BYTES = 8
_SHORT_LIST = 8
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_SMALL_TYPES = frozenset({int, float, bool, type(None), date, datetime, Decimal, UUID})


class NotPlain(Exception):
    """A value is not plain, so only decoding it again can show that it arrives unchanged."""


def min_size(payload: Any) -> int:
    """A lower bound for the size of any payload as JSON. It visits a shared container once."""
    return _min_size(_contents(payload), {})


def _min_size(values: Iterable[Any], known: dict[int, tuple[int, Any]]) -> int:
    size = 1
    for value in values:
        if type(value) in _SMALL_TYPES:
            size += 1
        elif isinstance(value, (str, bytes, bytearray)):
            size += len(value) + 2
        else:
            if id(value) not in known:
                # Holding the value keeps its id from being reused.
                known[id(value)] = _min_size(_contents(value), known), value
            size += known[id(value)][0]
    return size


def walk(value: Any) -> Iterator[Any]:
    """A value and every value inside it."""
    yield value
    for each in _contents(value):
        yield from walk(each)


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, _COLLECTIONS):
        return value
    if isinstance(value, dict):
        return [*value, *value.values()]
    if (names := field_names(type(value))) is not None:
        fields = [getattr(value, name, None) for name in names]
        return [*fields, extra] if (extra := getattr(value, "model_extra", None)) else fields
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    return value if isinstance(value, UserList) else ()


def plain_measure(annotation: Any, parents: tuple[Any, ...] = ()) -> Measure:
    """A function that estimates the size of a plain value, and raises `NotPlain` for any other.

    A value is plain if it is exactly of its annotated type, and is built from simple scalars,
    lists, dicts with str keys, and records that run no code when they are decoded.
    Such a value always arrives unchanged. Most payloads are plain, and checking for that is
    faster than decoding them again.
    """
    cls, arguments = class_of(annotation), get_args(annotation)
    if annotation in parents:
        return _not_plain
    if annotation is Any:
        return _measure_any
    if isinstance(cls, type) and cls in _SCALARS:
        return _SCALARS[cls]
    if is_union(annotation) and len(arguments) == 2 and arguments[1] is type(None):
        measure = plain_measure(arguments[0], parents)
        return lambda value: 0 if value is None else measure(value)
    if cls is list and len(arguments) < 2:
        return _list_measure(plain_measure(arguments[0] if arguments else Any, parents))
    if cls is dict and (not arguments or arguments[0] is str):
        return _dict_measure(plain_measure(arguments[1] if arguments else Any, parents))
    if _is_plain_record(annotation):
        fields = record_fields(annotation) or ()
        inner = (*parents, annotation)
        return _record_measure(cls, [(f.name, plain_measure(f.annotation, inner)) for f in fields])
    return _not_plain


def _is_plain_record(cls: Any) -> bool:
    is_record = isinstance(cls, type) and dataclasses.is_dataclass(cls)
    if not (is_record or is_subclass(cls, msgspec.Struct)) or hasattr(cls, "__post_init__"):
        return False
    for name in field_names(cls) or ():
        attribute = inspect.getattr_static(cls, name, None)
        is_property = hasattr(attribute, "__get__") and not inspect.ismemberdescriptor(attribute)
        if is_property or name.startswith("_"):
            return False
    return True


def _not_plain(value: Any) -> int:
    raise NotPlain


def _measure_str(value: Any) -> int:
    if type(value) is not str:
        raise NotPlain
    return len(value)


def _exactly(cls: type) -> Measure:
    def measure(value: Any) -> int:
        if type(value) is not cls:
            raise NotPlain
        return 0

    return measure


def _measure_datetime(value: Any) -> int:
    if type(value) is not datetime or value.tzinfo not in (None, UTC):
        raise NotPlain
    return 0


def _measure_float(value: Any) -> int:
    if type(value) is not float or not math.isfinite(value):
        raise NotPlain
    return 0


def _measure_any(value: Any) -> int:
    cls = type(value)
    if cls is str:
        return len(value)
    if cls is int or cls is bool or value is None:
        return 0
    return _UNANNOTATED.get(cls, _not_plain)(value)


def _list_measure(measure_item: Measure) -> Measure:
    takes_ints = measure_item in (_SCALARS[int], _measure_any)
    takes_strs = measure_item in (_measure_str, _measure_any)

    def measure(value: Any) -> int:
        if type(value) is not list:
            raise NotPlain
        size = _ITEM_BYTES * len(value)
        if len(value) > _SHORT_LIST:
            # These loops run in C.
            if takes_ints and countOf(map(type, value), int) == len(value):
                return size
            if takes_strs and countOf(map(type, value), str) == len(value):
                return size + sum(map(len, value))
        for item in value:
            size += measure_item(item)
            if size > MAX_BODY_BYTES:  # Shared containers could keep this loop going for hours.
                raise NotPlain
        return size

    return measure


def _dict_measure(measure_item: Measure) -> Measure:
    def measure(value: Any) -> int:
        if type(value) is not dict:
            raise NotPlain
        size = _ITEM_BYTES * len(value)
        for key, item in value.items():
            if type(key) is not str or size > MAX_BODY_BYTES:
                raise NotPlain
            size += len(key) + measure_item(item)
        return size

    return measure


def _record_measure(cls: type, fields: list[tuple[str, Measure]]) -> Measure:
    overhead = sum(len(name) + _ITEM_BYTES for name, _ in fields)

    def measure(value: Any) -> int:
        if type(value) is not cls:
            raise NotPlain
        size = overhead
        for name, measure_field in fields:
            size += measure_field(getattr(value, name, NotPlain))
        return size

    return measure


_SCALARS: dict[type, Measure] = {
    str: _measure_str,
    float: _measure_float,
    datetime: _measure_datetime,
    **{cls: _exactly(cls) for cls in (int, bool, date, Decimal, UUID)},
}
_UNANNOTATED: dict[type, Measure] = {
    float: _measure_float,
    list: _list_measure(_measure_any),
    dict: _dict_measure(_measure_any),
}
