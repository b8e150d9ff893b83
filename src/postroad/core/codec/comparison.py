"""Explaining how the value that a worker would receive differs from the one that was sent."""

from collections import deque
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

from postroad.core.codec.hints import class_of, field_names, is_pydantic, is_union, reachable
from postroad.core.text import brief

_ARRAYS = (list, tuple, deque)


def difference(sent: Any, arrived: Any, path: str = "", model_field: Any = None) -> str | None:
    """The first difference that a handler could notice, and its remedy. None if there is none.

    `model_field` is the field of the nearest pydantic model that the values are inside.
    """
    if sent == arrived or _is_same_but_unequal(sent, arrived):
        return None
    parts: list[tuple[str, Any, Any]]
    model_fields = {}
    if isinstance(sent, Mapping) and isinstance(arrived, Mapping) and sent.keys() == arrived.keys():
        parts = [(f"{path}[{k!r}]" if path else str(k), sent[k], arrived[k]) for k in sent]
    elif isinstance(sent, _ARRAYS) and isinstance(arrived, _ARRAYS) and len(sent) == len(arrived):
        pairs = enumerate(zip(sent, arrived, strict=True))
        parts = [(f"{path}[{i}]", old, new) for i, (old, new) in pairs]
    elif type(sent) is type(arrived) and (names := _attributes(sent)) is not None:
        prefix = f"{path}." if path else ""
        parts = [(prefix + n, getattr(sent, n, None), getattr(arrived, n, None)) for n in names]
        if is_pydantic(type(sent)):
            model_fields = {prefix + n: field for n, field in type(sent).model_fields.items()}
    else:
        change = f"{path or 'it'} is {brief(sent)} but would arrive as {brief(arrived)}"
        return f"{change}. {_remedy(sent, arrived, model_field)}"
    found = (difference(old, new, at, model_fields.get(at, model_field)) for at, old, new in parts)
    return next(filter(None, found), None)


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


def _remedy(sent: Any, arrived: Any, model_field: Any) -> str:
    old, new = type(sent), type(arrived)
    if hasattr(sent, "get_secret_value"):
        return (
            "Pydantic masks secrets in JSON. Send an id to look the secret up by, or send"
            " .get_secret_value() if the broker may store it."
        )
    hints = list(reachable(model_field.annotation)) if model_field else []
    lost = [cls for cls in old.__mro__ if cls not in new.__mro__]
    loses_annotated_class = any(class_of(hint) in lost for hint in hints)
    if loses_annotated_class and arrived is not None and any(map(is_union, hints)):
        return (
            "Inside a model, pydantic picks the member of a union from the JSON alone. Annotate"
            " the field with one type, or give each member a Literal field as a discriminator."
        )
    if old is new or loses_annotated_class:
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
