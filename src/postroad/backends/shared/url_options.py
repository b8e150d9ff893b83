"""Checking the options that follow the "?" of a broker URL."""

import re
from collections.abc import Collection

from postroad.core.errors import ConfigError, did_you_mean
from postroad.core.urls import BrokerURL


def check_option_names(url: BrokerURL, allowed: Collection[str]) -> None:
    """Refuse an unknown option, because a mistyped one would otherwise be silently ignored."""
    for name in url.query:
        if name not in allowed:
            remedy = f"The options are {', '.join(allowed)}." if allowed else "It takes none."
            raise ConfigError(
                f"{name!r} is not an option of {url}. {remedy}{did_you_mean(name, allowed)}"
            )


def read_option(url: BrokerURL, name: str, pattern: str, expected: str) -> str | None:
    """The option's value, or None. Not for secrets: an error shows the value."""
    value = url.query.get(name)
    if value is not None and not re.fullmatch(pattern, value):
        raise ConfigError(f"{name}={value} in {url} is not valid. Give {expected}.")
    return value
