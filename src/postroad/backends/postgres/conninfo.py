"""Connecting to the server that a URL names."""

import os
import re
from typing import Any

import psycopg

from postroad.backends.postgres.errors import translate_error
from postroad.core.errors import ConfigError
from postroad.core.urls import BrokerURL

_IGNORED_OPTIONS = (
    "prepared_statement_cache_size",
    "statement_cache_size",
    "prepare_threshold",
    "async_fallback",
    "pgbouncer",
)
"""Settings of other drivers, which a URL that is shared with the app may have."""
_SSL_MODES = {"true": "require", "false": "disable"}


async def connect(url: BrokerURL) -> psycopg.AsyncConnection[Any]:
    try:
        return await _connect(url, url.query)
    except psycopg.OperationalError as error:
        # A "+" in a password or a name stands for a space if `urlencode` wrote the URL. We cannot
        # tell whether it did, so after a refused login we try again with spaces.
        is_refused = isinstance(translate_error(error, url), ConfigError)
        if not is_refused or url.form_query() == url.query:
            raise
        return await _connect(url, url.form_query())


async def _connect(url: BrokerURL, options: dict[str, str]) -> psycopg.AsyncConnection[Any]:
    conninfo = psycopg.conninfo.make_conninfo("", **_parameters(url, options))
    return await psycopg.AsyncConnection.connect(conninfo, autocommit=True)


def _parameters(url: BrokerURL, options: dict[str, str]) -> dict[str, str]:
    """What the URL leaves out, libpq takes from the PG* environment variables, as psql does."""
    given = {
        "fallback_application_name": "postroad",
        "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", "5"),
        "user": url.user,
        "password": url.password,
        "dbname": url.path,
    }
    parameters = {name: value for name, value in (given | options).items() if value}
    parameters |= _addresses(url)
    for name in _IGNORED_OPTIONS:
        parameters.pop(name, None)
    if ssl := parameters.pop("ssl", None):  # This is asyncpg's name for sslmode.
        parameters.setdefault("sslmode", _SSL_MODES.get(ssl.lower(), ssl))
    hosts = parameters.get("host") or parameters.get("hostaddr") or os.environ.get("PGHOST", "")
    if "," in hosts:
        parameters.setdefault("target_session_attrs", "read-write")
    return parameters | {"client_encoding": "UTF8"}


def _addresses(url: BrokerURL) -> dict[str, str]:
    """libpq's lists of hosts and ports. Those in the query replace those before the path."""
    hosts = [host for host, _ in url.hosts]
    ports = [str(port or "") for _, port in url.hosts]
    if listed := ",".join(url.values("host")):
        hosts, own_ports = map(list, zip(*map(_split_port, listed.split(",")), strict=True))
        if any(own_ports):
            ports = own_ports
    lists = {"host": hosts, "port": url.values("port") or ports, "hostaddr": url.values("hostaddr")}
    return {name: ",".join(values) for name, values in lists.items() if any(values)}


def _split_port(host: str) -> tuple[str, str]:
    """SQLAlchemy writes `?host=name:port`. An IPv6 address or a socket's folder stays whole."""
    found = re.fullmatch(r"([\w.-]+):([0-9]+)", host)
    return (found[1], found[2]) if found else (host, "")
