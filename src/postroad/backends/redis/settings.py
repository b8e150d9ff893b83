"""Reading and checking a Redis URL."""

import re
from pathlib import Path
from typing import Any

from postroad.backends.shared.url_options import check_option_names, read_option
from postroad.core.errors import ConfigError
from postroad.core.urls import BrokerURL

Address = tuple[str, int]

_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
_OPTIONS = ("replicas", "fsync", *_TLS_FILES, *_SENTINEL_OPTIONS)


class RedisSettings:
    """The addresses, logins and options that a URL gives."""

    def __init__(self, url: BrokerURL) -> None:
        _check_form(url)
        port = 26379 if url.variant else 6379
        self.addresses = [(host or "localhost", given or port) for host, given in url.hosts]
        self.service, self.database = _read_path(url)
        """`service` is Sentinel's name for the primary. It is None unless the URL names Sentinels.
        """
        self.login = _login(url.user, url.password)
        self.sentinel_login = _login(*map(url.query.get, _SENTINEL_OPTIONS))
        self.tls = _read_tls(url)
        self.replicas = int(read_option(url, "replicas", "[0-9]{1,3}", "a number") or 0)
        self.fsync = read_option(url, "fsync", "true|false", "true or false") == "true"

    def redact(self, text: str) -> str:
        """Hide passwords. A server's error for an unknown command repeats the arguments."""
        for login in (self.login, self.sentinel_login):
            if password := login["password"]:
                text = text.replace(f"'{password}'", "'***'")
        return text


def _check_form(url: BrokerURL) -> None:
    if url.variant not in ("", "sentinel"):
        raise ConfigError(
            f"{url.scheme}+{url.variant}:// is not supported. Use {url.scheme}:// for one server,"
            f" or {url.scheme}+sentinel:// for failover. Postroad does not run on Cluster."
        )
    if len(url.hosts) > 1 and not url.variant:
        raise ConfigError(
            f"{url} names several servers, but Postroad does not run on Cluster. Name one, or"
            f" write {url.scheme}+sentinel:// if they are Sentinels."
        )
    check_option_names(url, _OPTIONS)


def _read_path(url: BrokerURL) -> tuple[str | None, int]:
    service, _, database = url.path.partition("/") if url.variant else (None, "", url.path)
    if service == "":
        raise ConfigError(
            f"{url} does not say which primary to ask Sentinel for. Add its name, as in"
            f" {url.scheme}+sentinel://host:26379/mymaster/0."
        )
    if not re.fullmatch("[0-9]{0,9}", database):
        raise ConfigError(f"{database!r} in {url} is not a database. Give its number, such as 0.")
    return service, int(database or 0)


def _login(username: str | None, password: str | None) -> dict[str, Any]:
    return {"username": username or None, "password": password or ("" if username else None)}


def _read_tls(url: BrokerURL) -> dict[str, Any] | None:
    files = {name: url.query[name] for name in _TLS_FILES if name in url.query}
    is_secure = url.scheme in ("rediss", "valkeys")
    for name, path in files.items():
        if not is_secure:
            raise ConfigError(f"{url} has {name}, which needs TLS. Write {url.scheme}s://.")
        if not Path(path).is_file():
            raise ConfigError(f"{name}={path} in {url} is not a file. Give a PEM file's path.")
    return files | {"ssl_cert_reqs": "required", "ssl_check_hostname": True} if is_secure else None
