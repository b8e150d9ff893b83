"""Values to JSON. msgspec writes most types, and this module converts the others for it."""

import ipaddress
import sys
from collections import UserList, deque
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from postroad.core.codec import models
from postroad.core.codec.hints import is_pydantic, is_pydantic_type

TEXT_TYPES = (
    PurePath,
    Fraction,
    complex,
    ZoneInfo,
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Network,
    ipaddress.IPv6Network,
)
"""Classes that travel as `str(value)`, and are rebuilt with `cls(text)`."""

# An instance of a subclass travels as its base class. These call the methods of the base class,
# because a subclass may override them: `str()` of Django's SafeString is a SafeString again.
_CONVERSIONS: dict[Any, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: memoryview,
    Decimal: Decimal,
    datetime: lambda value: _standard_class(value).combine(value, datetime.timetz(value)),
    date: lambda value: _standard_class(value).fromordinal(value.toordinal()),
    time: time.isoformat,
    timedelta: timedelta.__pos__,
    TEXT_TYPES: str,
    Mapping: dict,
    (deque, UserList): list,
}


def to_json_value(value: Any) -> Any:
    """The value of a key field as JSON has it. What has no simple JSON form becomes its text."""

    def simplify_or_str(value: Any) -> Any:
        try:
            return _simplify(value)
        except TypeError:
            return str(value)

    return msgspec.to_builtins(value, enc_hook=simplify_or_str)


def _standard_class(value: date) -> Any:
    """`date` or `datetime`. Under freezegun, those names mean its subclasses in every module."""
    return next(cls for cls in type(value).__mro__ if cls.__module__ == "datetime")


def _simplify(value: Any) -> Any:
    """Convert a value that msgspec cannot write into one that it can."""
    cls: Any = type(value)
    if value is None or isinstance(value, bool | tuple | frozenset):
        # msgspec writes these itself, except as the keys of a dict.
        raise TypeError(f"a JSON key is text or a number, so it cannot be a {cls.__name__}")
    for base, convert in _CONVERSIONS.items():
        if issubclass(cls, base):
            return convert(value)
    if is_pydantic_type(cls):
        return models.adapter(cls).dump_python(value, mode="json")
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.bool_ | numpy.integer | numpy.floating):
        return float(value) if isinstance(value, numpy.floating) else value.item()
    # A lazy translation is no str, but it has the methods of one and is equal to its text.
    if hasattr(value, "casefold") and value == (text := str(value)):
        return text
    raise TypeError(f"JSON cannot hold a {cls.__name__}")


def _encoder(dump_model: Callable[[Any], Any]) -> Callable[[Any], bytes]:
    def convert(value: Any) -> Any:
        return dump_model(value) if is_pydantic(type(value)) else _simplify(value)

    return msgspec.json.Encoder(enc_hook=convert).encode


encode = _encoder(models.dump)
encode_renamed = _encoder(models.dump_renamed)
encode_sparse = _encoder(models.dump_sparse)
