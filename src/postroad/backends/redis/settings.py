"""Reading and checking a Redis URL."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from postroad.backends.shared.url_options import check_option_names, read_option
from postroad.core.errors import ConfigError
from postroad.core.urls import BrokerURL

Address = tuple[str, int]

_NO_HOST = ([("", None)], [("localhost", None)])
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
_TLS_OPTIONS = (*_TLS_FILES, "ssl_cert_reqs", "ssl_check_hostname")
_DATABASE_OPTIONS = ("db", "virtual_host")
_IGNORED_OPTIONS = (
    "client_name",
    "decode_responses",
    "encoding",
    "encoding_errors",
    "health_check_interval",
    "max_connections",
    "protocol",
    "retry_on_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
    "socket_timeout",
    "timeout",
)
"""redis-py's settings for the app's own connections. With them, one URL can serve both."""
_OPTIONS = (
    "replicas",
    "fsync",
    "username",
    "password",
    *_DATABASE_OPTIONS,
    *_TLS_OPTIONS,
    *_SENTINEL_OPTIONS,
    *_IGNORED_OPTIONS,
)


class TLSSettings(NamedTuple):
    ca_file: str | None
    cert_file: str | None
    key_file: str | None
    verify: bool
    check_hostname: bool


class RedisSettings:
    """The addresses, logins and options that a URL gives."""

    def __init__(self, url: BrokerURL) -> None:
        _check_form(url)
        self.socket_path = url.path if url.variant == "socket" else None
        port = 26379 if url.variant == "sentinel" else 6379
        self.addresses = [(host or "localhost", given or port) for host, given in url.hosts]
        self.service, self.database = _read_path(url)
        """`service` is Sentinel's name for the primary. It is None unless the URL names Sentinels.
        """
        self.login = _login(
            url.user or url.query.get("username"), url.password or url.query.get("password")
        )
        self.sentinel_login = _login(*map(url.query.get, _SENTINEL_OPTIONS))
        self.tls = _read_tls(url)
        self.replicas = int(read_option(url, "replicas", "[0-9]{1,3}", "a number") or 0)
        self.guards_failover = self.replicas > 0 or "replicas" not in url.query
        """With Sentinel, whether a send waits for the replicas that are in sync."""
        self.fsync = read_option(url, "fsync", "true|false", "true or false") == "true"

    def redact(self, text: str) -> str:
        """Hide passwords. A server's error for an unknown command repeats the arguments."""
        for login in (self.login, self.sentinel_login):
            if password := login["password"]:
                text = text.replace(f"'{password}'", "'***'")
        return text


def _check_form(url: BrokerURL) -> None:
    if url.variant not in ("", "sentinel", "socket"):
        raise ConfigError(
            f"{url.scheme}+{url.variant}:// is not supported. Use {url.scheme}:// for one server,"
            f" or {url.scheme}+sentinel:// for failover. Postroad does not run on Cluster."
        )
    if len(url.hosts) > 1 and not url.variant:
        raise ConfigError(
            f"{url} names several servers, but Postroad does not run on Cluster. Name one, or"
            f" write {url.scheme}+sentinel:// if they are Sentinels."
        )
    if url.variant == "socket" and (url.hosts not in _NO_HOST or not url.path or _is_secure(url)):
        raise ConfigError(
            f"{url} does not name a Unix socket. Give its absolute path, without a host or TLS, as"
            " in unix:///run/redis/redis.sock?db=0."
        )
    check_option_names(url, _OPTIONS)


def _is_secure(url: BrokerURL) -> bool:
    return url.scheme in ("rediss", "valkeys")


def _read_path(url: BrokerURL) -> tuple[str | None, int]:
    service, database = None, url.path
    if url.variant == "sentinel":
        service, _, database = url.path.partition("/")
    elif url.variant == "socket":
        database = ""
    if service == "":
        raise ConfigError(
            f"{url} does not say which primary to ask Sentinel for. Add its name, as in"
            f" {url.scheme}+sentinel://host:26379/mymaster/0."
        )
    if not re.fullmatch("[0-9]{0,9}", database):
        raise ConfigError(f"{database!r} in {url} is not a database. Give its number, such as 0.")
    options = (read_option(url, name, "[0-9]{1,9}", "a number") for name in _DATABASE_OPTIONS)
    numbers = sorted({int(given) for given in (database, *options) if given})
    if len(numbers) > 1:
        raise ConfigError(f"{url} names the databases {numbers[0]} and {numbers[1]}. Keep one.")
    return service, numbers[0] if numbers else 0


def _login(username: str | None, password: str | None) -> dict[str, Any]:
    return {"username": username or None, "password": password or ("" if username else None)}


def _read_tls(url: BrokerURL) -> TLSSettings | None:
    if not _is_secure(url):
        if given := [name for name in _TLS_OPTIONS if name in url.query]:
            raise ConfigError(f"{url} has {given[0]}, which needs TLS. Write {url.scheme}s://.")
        return None
    for name in _TLS_FILES:
        if (path := url.query.get(name)) and not Path(path).is_file():
            raise ConfigError(f"{name}={path} in {url} is not a file. Give a PEM file's path.")
    ca_file, cert_file, key_file = map(url.query.get, _TLS_FILES)
    # Celery writes CERT_NONE. For a client, "optional" checks as much as "required" does.
    pattern = r"(?i)(ssl\.)?(cert_)?(none|optional|required)"
    wanted = read_option(url, "ssl_cert_reqs", pattern, "required or none") or "required"
    verify = not wanted.lower().endswith("none")
    pattern = "(?i)true|false|yes|no|1|0"
    checks_name = read_option(url, "ssl_check_hostname", pattern, "true or false") or "true"
    check_hostname = verify and checks_name.lower() in ("true", "yes", "1")
    return TLSSettings(ca_file, cert_file, key_file, verify, check_hostname)
