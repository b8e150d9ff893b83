"""Translating psycopg's errors into Postroad's."""

import re

import psycopg
from psycopg import errors

from postroad.core.errors import ConfigError, PostroadError, QueueFull, Unavailable
from postroad.core.urls import BrokerURL

# libpq gives no SQLSTATE for a refused connection, so these patterns match its text. "no such
# user", "no such database" and "unsupported startup parameter" come from PgBouncer.
_REMEDIES = {
    r"authentication failed|no password supplied|role \".*\" (does not exist|is not permitted)"
    r"|no such user": "Check the user and the password in the URL.",
    r"database \".*\" does not exist|no such database": "Create the database, or name another.",
    r"pg_hba\.conf|permission denied for database": "Have the server admit this user and host.",
    r"certificate verify failed|root certificate file|does not match host name": (
        "Give sslrootcert= the authority that signed the server's certificate, and use a host name"
        " that the certificate has."
    ),
    r"invalid \S+ value|invalid integer value|invalid connection option|bad value for"
    r"|unsupported startup parameter": "The URL's query takes libpq's connection parameters.",
}


def translate_error(error: psycopg.Error, url: BrokerURL) -> PostroadError:
    # Use only the primary message. The details can quote a row, and so reveal a payload.
    reason = " ".join((error.diag.message_primary or str(error)).split()).rstrip(".")
    if isinstance(error, errors.DiskFull):
        return QueueFull(f"The disk of {url} is full: {reason}. Make room on it.")
    if isinstance(error, errors.InsufficientPrivilege):
        return ConfigError(
            f"The role lacks a right on {url}: {reason}. Have the database's owner run"
            " `postroad migrate`, and grant this role the use of the schema postroad, its tables"
            " and its sequences, and EXECUTE ON ALL ROUTINES in it."
        )
    if error.sqlstate is None:
        for pattern, remedy in _REMEDIES.items():
            if re.search(pattern, reason):
                return ConfigError(f"Cannot connect to {url}: {reason}. {remedy}")
    return Unavailable(f"{url} cannot be used for now: {reason}.")


def keeps_connection_usable(error: psycopg.Error) -> bool:
    """Other errors cause a reconnect, which finds a new primary or recreates a dropped schema."""
    return isinstance(error, errors.DiskFull | errors.LockNotAvailable | errors.DeadlockDetected)
