"""The URLs of the broker, the store and the blobs. None of them prints its password."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_plus

from postroad.core.errors import ConfigError


@dataclass(frozen=True)
class ConnectionURLs:
    """The URLs as the user gave them. One that is None comes from the environment at first use."""

    broker: str | None = None
    store: str | None = None
    blobs: str | None = None

    def __repr__(self) -> str:
        return "ConnectionURLs(...)"


_SERVER = re.compile(
    r"(?:(?P<user>[^:/@?#]*)(?::(?P<password>[^/@?#]*))?@)?"
    r"(?P<hosts>[^/@?#]*)(?:/(?P<path>[^@?#]*))?(?:\?(?P<query>[^#]*))?"
)
_HOST = re.compile(r"(?:\[(?P<ipv6>[^]]+)\]|(?P<name>[^:\[\]]*))(?::(?P<port>[0-9]{1,5}))?")

_ALIASES = {
    "pyamqp": "amqp",
    "librabbitmq": "amqp",
    "unix": "redis+socket",
    "redis+unix": "redis+socket",
    "valkey+unix": "valkey+socket",
}
"""The schemes of Celery and redis-py that mean one of ours."""

_MAY_HOLD_AT_SIGN = re.compile(
    r"[\w.]*(user|pass|secret|name|principal|client|options|profile|host|cert|file|location|config)"
    r"[\w.]*=|ssl\w+="
)
"""The options whose values may contain "@". In any other option, an "@" more likely means that a
password has an unencoded "?", and that we took the rest of the password for the query."""


class BrokerURL:
    """A parsed URL of a broker or a store. Its fields are percent-decoded.

    `str(url)` is safe to show. `url.secret` is the whole URL, password included.
    """

    def __init__(self, text: str, role: str = "broker") -> None:
        found = re.fullmatch(r"([A-Za-z][\w-]*(?:\+[\w-]+)?)://(.*)", str(text).strip(), re.DOTALL)
        if found is None:
            raise ConfigError(
                f"The {role} URL does not start with a scheme."
                " Write it like sqlite:///postroad.db or postgresql://user:password@host/db."
            )
        written, rest = found.groups()
        scheme = _ALIASES.get(written.lower(), written.lower())
        self.scheme: str = scheme.partition("+")[0]
        self.variant: str = scheme.partition("+")[2]
        """What followed a "+" in the scheme: a mode of ours, or SQLAlchemy's driver.

        It is "socket" for a Redis on a Unix socket, and `path` is then the socket's absolute path.
        """
        self.user: str | None = None
        self.password: str | None = None
        self.hosts: list[tuple[str, int | None]] = []
        self._options: list[tuple[str, str]] = []
        if self.scheme == "sqlite":
            self._read_file(rest)
        else:
            # Celery writes the nodes of a cluster as whole URLs with ";" between them.
            self._read_server(scheme, rest.split(f";{written}://"))
        self.query = {name: self._decode(name, value) for name, value in self._options}
        """The options after the "?". Of a repeated option, this has the last value."""

    def values(self, name: str) -> list[str]:
        """Every value of an option that may be repeated."""
        return [self._decode(name, value) for given, value in self._options if given == name]

    def _decode(self, name: str, value: str) -> str:
        # URLs written for the first release rely on "+" being a space in these options.
        is_form_encoded = self.scheme == "kafka" or name.startswith("sentinel_")
        return unquote_plus(value) if is_form_encoded else _decode_value(name, value)

    def form_query(self) -> dict[str, str]:
        """The options as an HTML form encodes them, where every "+" is a space."""
        return {name: unquote_plus(value) for name, value in self._options}

    def _read_file(self, rest: str) -> None:
        path, _, query = rest.partition("?")
        if not path.startswith("/") or path in ("/", "/:memory:"):
            raise ConfigError(
                "A SQLite URL names a file. Write sqlite:///relative/path.db with"
                " three slashes, or sqlite:////absolute/path.db with four."
            )
        # The path is made absolute now, so that a later chdir cannot lead to a second file.
        self.path = str(Path(path[1:]).expanduser().resolve())
        self._options = _split_query(query)
        self.secret = self._shown = f"sqlite:///{self.path}"

    def _read_server(self, scheme: str, urls: list[str]) -> None:
        parts, *others = nodes = [self._match_server(url) for url in urls]
        hosts = ",".join(node["hosts"] for node in nodes)
        if any(other | {"hosts": ""} != parts | {"hosts": ""} for other in others):
            raise ConfigError(
                f"The {self.scheme}:// URLs that ';' separates differ in more than their hosts."
                " They must be nodes of one cluster, with the same login, path and options."
            )
        self.user = parts["user"] and unquote(parts["user"])
        self.password = parts["password"] and unquote(parts["password"])
        self.hosts = [
            (unquote(host["ipv6"] or host["name"]), int(host["port"]) if host["port"] else None)
            for host in filter(None, map(_HOST.fullmatch, hosts.split(",")))
        ]
        path = f"/{parts['path']}" if parts["path"] else ""
        self.path = unquote(path if self.variant == "socket" else path[1:])
        self._options = _split_query(parts["query"] or "")
        self.secret = ";".join(f"{scheme}://{url}" for url in urls)
        # The query is left out too: it can hold passwords under any name.
        self._shown = f"{scheme if self.variant == 'socket' else self.scheme}://{hosts}{path}"

    def _match_server(self, url: str) -> dict[str, Any]:
        if parts := _SERVER.fullmatch(url):
            hosts = map(_HOST.fullmatch, parts["hosts"].split(","))
            with_at_sign = [each for each in (parts["query"] or "").split("&") if "@" in each]
            are_hosts_valid = all(host and int(host["port"] or 0) < 2**16 for host in hosts)
            if are_hosts_valid and all(map(_MAY_HOLD_AT_SIGN.match, with_at_sign)):
                return parts.groupdict()
        raise ConfigError(
            f"The {self.scheme}:// URL is not of the form user:password@host:port/path. If the"
            " password or an option has /, @, # or ?, percent-encode it: %2F, %40, %23, %3F."
        )

    def __str__(self) -> str:
        return self._shown

    __repr__ = __str__


def _split_query(query: str) -> list[tuple[str, str]]:
    """The name and the still encoded value of each option that has a value."""
    options = (option.partition("=") for option in query.split("&"))
    return [(unquote_plus(name), value) for name, _, value in options if value]


def _decode_value(name: str, value: str) -> str:
    """Decode an option's value. A "+" is a plus sign, as in libpq, unless it must be a space.

    `urlencode` and SQLAlchemy write a space as "+", and a plus sign as "%2B".
    """
    spaced = unquote_plus(value)
    # `Path.exists` would raise for a value that is too long to be a path.
    is_file = os.sep in spaced and os.path.exists(spaced)  # noqa: PTH110
    return spaced if name == "options" or "+" in spaced or is_file else unquote(value)
