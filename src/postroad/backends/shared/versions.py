"""Refusing what a later release has stored, before anything of it is misread or changed."""

import msgspec

from postroad.core.errors import ConfigError


class Versioned(msgspec.Struct):
    """All that can be read of a JSON record until its version has been checked."""

    version: int


def check_version(what: object, found: int, known: int) -> None:
    if found > known:
        raise ConfigError(
            f"{what} has format version {found}, and this Postroad reads up to {known}."
            " Upgrade Postroad."
        )
