"""The rules for the names of apps, tasks and events.

Backends use characters that these rules forbid in their own internal names, so those never collide
with a user's.
"""

import re

from postroad.core.errors import ConfigError

_WORD = r"[\w-]+"
_MAX_BYTES = 200


def check_app_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(_WORD, name):
        raise ConfigError(
            f"{name!r} cannot name an app. Use letters, digits, '_' and '-', such as 'billing'."
        )
    return name


def check_name(kind: str, name: object) -> str:
    if (
        not isinstance(name, str)
        or not re.fullmatch(rf"{_WORD}(\.{_WORD})*", name)
        or len(name.encode()) > _MAX_BYTES
    ):
        raise ConfigError(
            f"{name!r} cannot name {kind}. Use letters, digits, '_' and '-', with dots between"
            f' words, in at most {_MAX_BYTES} bytes, as in "order.created".'
        )
    return name
