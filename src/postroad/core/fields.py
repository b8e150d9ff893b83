"""Options that name a field of the payload, or a tuple of fields, as `key` and `once` do.

Brokers store such an option as one text, so a tuple is kept as its names joined by tabs.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from postroad.core.codec import to_json_value
from postroad.core.envelope import to_key
from postroad.core.errors import ConfigError

Fields = str | tuple[str, ...]

_SEPARATOR = "\t"


def join_fields(option: str, fields: object) -> str:
    names: Any = fields if isinstance(fields, tuple | list) else [fields]
    are_names = all(isinstance(name, str) and _SEPARATOR not in name for name in names)
    if not names or not are_names or len({*names}) < len(names):
        raise ConfigError(
            f"{option}={fields!r} is not allowed. Give the name of a field, or a tuple of"
            " different names."
        )
    return _SEPARATOR.join(names)


def split_fields(joined: str) -> list[str]:
    return joined.split(_SEPARATOR)


def as_given(joined: str) -> Fields:
    return tuple(split_fields(joined)) if _SEPARATOR in joined else joined


def to_key_value(value: object) -> Any:
    """The JSON value of a key field's Python value."""
    return value if type(value) in (int, str) else to_json_value(value)


def key_of(fields: str, json_value_of: Callable[[str], Any]) -> str | None:
    """The key of a payload. For several fields it is a JSON array of their keys, without spaces.

    A payload has no key if all the fields are null.
    """
    if _SEPARATOR not in fields:
        return to_key(fields, json_value_of(fields))
    keys = [to_key(name, json_value_of(name)) for name in split_fields(fields)]
    if all(key is None for key in keys):
        return None
    return to_key(str(as_given(fields)), msgspec.json.encode(keys).decode())


def key_from_value(value: object) -> str | None:
    """The key of a payload whose key field has this value, or whose key fields have this tuple."""
    values = value if isinstance(value, tuple) and value else (value,)
    by_name = {f"key[{index}]" if index else "key": each for index, each in enumerate(values)}
    return key_of(_SEPARATOR.join(by_name), lambda name: to_key_value(by_name[name]))
