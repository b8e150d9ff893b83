"""Explaining how the value that a worker would receive differs from the one that was sent."""

from collections import deque
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

from postroad.core.codec.hints import field_names, is_pydantic
from postroad.core.text import brief

_ARRAYS = (list, tuple, deque)


def difference(sent: Any, arrived: Any, path: str = "") -> str | None:
    """The first difference that a handler could notice, and its remedy. None if there is none."""
    if sent == arrived or _is_same_but_unequal(sent, arrived):
        return None
    parts: list[tuple[str, Any, Any]]
    if isinstance(sent, Mapping) and isinstance(arrived, Mapping) and sent.keys() == arrived.keys():
        parts = [(f"{path}[{k!r}]" if path else str(k), sent[k], arrived[k]) for k in sent]
    elif isinstance(sent, _ARRAYS) and isinstance(arrived, _ARRAYS) and len(sent) == len(arrived):
        pairs = enumerate(zip(sent, arrived, strict=True))
        parts = [(f"{path}[{i}]", old, new) for i, (old, new) in pairs]
    elif type(sent) is type(arrived) and (names := _attributes(sent)) is not None:
        prefix = f"{path}." if path else ""
        parts = [(prefix + n, getattr(sent, n, None), getattr(arrived, n, None)) for n in names]
    else:
        change = f"{path or 'it'} is {brief(sent)} but would arrive as {brief(arrived)}"
        return f"{change}. {_remedy(sent, arrived)}"
    return next(filter(None, (difference(old, new, where) for where, old, new in parts)), None)


def _attributes(record: Any) -> tuple[str, ...] | None:
    names = field_names(record.__class__)
    if names is not None and is_pydantic(type(record)):
        return (*names, "model_extra", *(record.__pydantic_private__ or ()))
    return names


def _is_same_but_unequal(sent: Any, arrived: Any) -> bool:
    if isinstance(sent, datetime) and isinstance(arrived, datetime):
        # In the hour that a clock change repeats, == is false across zones even for one instant.
        return sent.isoformat() == arrived.isoformat()
    return isinstance(sent, Decimal) and repr(sent) == repr(arrived)  # Decimal("NaN").


def _remedy(sent: Any, arrived: Any) -> str:
    old, new = type(sent), type(arrived)
    if hasattr(sent, "get_secret_value"):
        return (
            "Pydantic masks secrets in JSON. Send an id to look the secret up by, or send"
            " .get_secret_value() if the broker may store it."
        )
    if old is new:
        return (
            "JSON, a validator or a serializer changes it on the way. Annotate what it contains,"
            " or pass a value that is read back unchanged."
        )
    if issubclass(old, new):
        return f"Only the annotated class travels. Annotate it as {old.__name__}, or convert it."
    if field_names(old) is not None and field_names(new) is not None:
        return (
            "Pass a value of the annotated type. If that is a union, make its members differ in"
            " JSON, for example by a Literal field."
        )
    return f"Pass a value of the annotated type, or annotate it as {old.__name__}."
