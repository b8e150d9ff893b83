"""The URLs of the broker, the store and the blobs. None of them prints its password."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, unquote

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
    r"(?P<hosts>[^/@?#]*)(?:/(?P<path>[^@?#]*))?(?:\?(?P<query>[^@#]*))?"
)
_HOST = re.compile(r"(?:\[(?P<ipv6>[^]]+)\]|(?P<name>[^:\[\]]*))(?::(?P<port>[0-9]{1,5}))?")


class BrokerURL:
    """A parsed URL of a broker or a store. Its fields are percent-decoded.

    `str(url)` is safe to show. `url.secret` is the whole URL, password included.
    """

    def __init__(self, text: str, role: str = "broker") -> None:
        found = re.fullmatch(r"([A-Za-z][\w-]*)(\+[\w-]+)?://(.*)", str(text).strip(), re.DOTALL)
        if found is None:
            raise ConfigError(
                f"The {role} URL does not start with a scheme."
                " Write it like sqlite:///postroad.db or postgresql://user:password@host/db."
            )
        self.scheme = found[1].lower()
        self.variant = (found[2] or "").lstrip("+").lower()
        """What followed a "+" in the scheme: a mode of ours, or SQLAlchemy's driver."""
        self.user: str | None = None
        self.password: str | None = None
        self.hosts: list[tuple[str, int | None]] = []
        self.query: dict[str, str] = {}
        if self.scheme == "sqlite":
            self._read_file(found[3])
        else:
            self._read_server(found[3])

    def _read_file(self, rest: str) -> None:
        if not rest.startswith("/") or rest in ("/", "/:memory:") or "?" in rest:
            raise ConfigError(
                "A SQLite URL names a file and nothing else. Write sqlite:///relative/path.db with"
                " three slashes, or sqlite:////absolute/path.db with four."
            )
        # The path is made absolute now, so that a later chdir cannot lead to a second file.
        self.path = str(Path(rest[1:]).expanduser().resolve())
        self.secret = self._shown = f"sqlite:///{self.path}"

    def _read_server(self, rest: str) -> None:
        parts = _SERVER.fullmatch(rest)
        hosts = [_HOST.fullmatch(host) for host in parts["hosts"].split(",")] if parts else [None]
        if parts is None or not all(host and int(host["port"] or 0) < 2**16 for host in hosts):
            raise ConfigError(
                f"The {self.scheme}:// URL is not of the form user:password@host:port/path. If the"
                " password has /, @, # or ?, percent-encode it: %2F, %40, %23, %3F."
            )
        self.user = parts["user"] and unquote(parts["user"])
        self.password = parts["password"] and unquote(parts["password"])
        self.hosts = [
            (unquote(host["ipv6"] or host["name"]), int(host["port"]) if host["port"] else None)
            for host in filter(None, hosts)
        ]
        self.path = unquote(parts["path"] or "")
        self.query = dict(parse_qsl(parts["query"] or ""))
        self.secret = f"{self.scheme}{'+' * bool(self.variant)}{self.variant}://{rest}"
        # The query is left out too: it can hold passwords under any name.
        path = f"/{parts['path']}" if parts["path"] else ""
        self._shown = f"{self.scheme}://{parts['hosts']}{path}"

    def __str__(self) -> str:
        return self._shown

    __repr__ = __str__
