"""Pydantic models: writing them so that they can be read back, and keeping their unset fields.

Nothing here imports pydantic before the user's own code has.
"""

import functools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, get_origin

import msgspec

from postroad.core.codec.hints import field_names, is_pydantic
from postroad.core.envelope import MAX_HEADER_BYTES

UNSET_HEADER = "unsetfields"
"""The header that lists the fields which the sender's models left at their defaults.

The body holds these fields too, because other readers of it may not know the defaults.
"""

_Path = tuple[str | int, ...]
_decode_header = msgspec.json.Decoder(list[tuple[_Path, list[str]]]).decode


@functools.lru_cache(maxsize=1_024)
def adapter(annotation: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(annotation)


def dump(model: Any) -> Any:
    """A model as pydantic writes it, unless its own class could not read that."""
    if _has_one_way_alias(model.__class__):
        return dump_renamed(model)
    return msgspec.Raw(_json(model))


def dump_renamed(model: Any) -> Any:
    """A model with each field, at any depth, under a name that validation reads."""
    return _rewrite(model, msgspec.json.decode(_json(model)), sparse=False)


def dump_sparse(model: Any) -> Any:
    """Like `dump_renamed`, but without the unset fields that the worker can fill in itself."""
    return _rewrite(model, msgspec.json.decode(_json(model)), sparse=True)


def path_in_json(cls: Any, name: str) -> _Path:
    """Where a field is in a body: under the name that pydantic writes, if it also reads that."""
    field, config = cls.model_fields[name], cls.model_config
    alias = field.validation_alias if config.get("validate_by_alias", True) else None
    choices = getattr(alias, "choices", [alias or name])
    readable = [tuple(getattr(choice, "path", [choice])) for choice in choices]
    if config.get("populate_by_name") or config.get("validate_by_name"):
        readable.append((name,))
    written = (field.serialization_alias or name,)
    return written if written in readable else min(readable, key=len)


def unset_header(payload: Any) -> tuple[str | None, bool]:
    """The value of `UNSET_HEADER` for a payload, and whether all unset fields fitted into it."""
    entries, size, complete = [], 1, True
    for entry in map(msgspec.json.encode, _unset_fields(payload, ())):
        size += len(entry) + 1
        if size > MAX_HEADER_BYTES:
            complete = False
            break
        entries.append(entry.decode())
    return f"[{','.join(entries)}]" if entries else None, complete


def restore_unset(payload: Any, header: str) -> None:
    """Mark the fields that the header lists as unset in a decoded payload."""
    try:
        entries = _decode_header(header)
    except ValueError:
        return
    for path, names in entries:
        # The worker's classes may be older or newer than the sender's, and lack this model.
        with suppress(KeyError, AttributeError):
            model = functools.reduce(lambda value, step: dict(_parts(value))[step], path, payload)
            fields = type(model).model_fields
            model.model_fields_set.difference_update(
                name for name in names if name in fields and not fields[name].is_required()
            )


def _json(model: Any) -> str:
    return model.model_dump_json(by_alias=True, round_trip=True, warnings=False)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1_024)
def _has_one_way_alias(cls: Any) -> bool:
    return any(
        path_in_json(cls, name) != (field.serialization_alias or name,)
        for name, field in cls.model_fields.items()
    )


def _rewrite(value: Any, dumped: Any, sparse: bool) -> Any:
    """Walk a value and its JSON side by side, and move or drop the fields of each model."""
    cls = type(value)
    if getattr(cls, "__pydantic_root_model__", False):
        return _rewrite(value.root, dumped, sparse)
    if isinstance(dumped, dict) and is_pydantic(cls):
        return _rewrite_model(value, dumped, sparse)
    parts = [part for _, part in _parts(value)]
    if isinstance(value, set | frozenset):
        parts = list(value)
    if not isinstance(dumped, list | dict) or len(parts) != len(dumped):
        return dumped
    if isinstance(dumped, list):
        return [_rewrite(part, item, sparse) for part, item in zip(parts, dumped, strict=True)]
    return {k: _rewrite(part, dumped[k], sparse) for part, k in zip(parts, dumped, strict=True)}


def _rewrite_model(model: Any, dumped: dict[str, Any], sparse: bool) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for name, field in type(model).model_fields.items():
        written = field.serialization_alias or name
        if written not in dumped:
            continue
        item = dumped.pop(written)
        if not (sparse and _can_omit(model, name, field)):
            path = path_in_json(type(model), name)
            _put(result, path, _rewrite(getattr(model, name), item, sparse))
            if path != (written,) and _keeps_alias(model, name, field, item):
                result.setdefault(written, item)
    return dumped | result


def _keeps_alias(model: Any, name: str, field: Any, item: Any) -> bool:
    """Whether to write a renamed field under the name that pydantic gave it as well.

    Other readers may rely on that name for a field with a default, such as a version number.
    """
    if field.is_required() or model.model_config.get("extra") not in (None, "ignore"):
        return False
    return name not in model.model_fields_set or not isinstance(item, list | dict)


def _can_omit(model: Any, name: str, field: Any) -> bool:
    value = getattr(model, name)
    is_empty_default = field.default_factory in (list, dict, set) and not value
    if name in model.model_fields_set or not (is_empty_default or value == field.default):
        return False
    # A Literal tells the members of a union apart. Any field of an event may be its key, or the
    # `once` field of a subscriber, and for those only None means the same as a missing field.
    is_event = hasattr(model, "__postroad_event__")
    return get_origin(field.annotation) is not Literal and (value is None or not is_event)


def _put(container: Any, path: _Path, item: Any) -> None:
    """Set the item at an `AliasPath`, and create the objects and arrays on the way to it."""
    step, *rest = path
    if isinstance(step, int):
        container += [None] * (max(step + 1, -step) - len(container))
    else:
        container.setdefault(step, None)
    if not rest:
        container[step] = item
        return
    container[step] = container[step] or ([] if isinstance(rest[0], int) else {})
    _put(container[step], tuple(rest), item)


def _unset_fields(value: Any, path: _Path) -> Iterator[tuple[_Path, list[str]]]:
    if is_pydantic(cls := value.__class__):
        given = value.model_fields_set
        if unset := [name for name in field_names(cls) or () if name not in given]:
            yield path, unset
    for step, part in _parts(value):
        if type(part) not in (str, int, float, bool) and part is not None:
            yield from _unset_fields(part, (*path, step))


def _parts(value: Any) -> Iterable[tuple[str | int, Any]]:
    """The values directly inside a value, each with its name or position."""
    if (names := field_names(value.__class__)) is not None:
        return ((name, getattr(value, name, None)) for name in names)
    if isinstance(value, Mapping):
        return ((k if isinstance(k, str) else i, value[k]) for i, k in enumerate(value))
    return enumerate(value) if isinstance(value, list | tuple | deque) else ()
