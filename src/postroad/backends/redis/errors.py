"""Translating redis-py's errors into Postroad's."""

import ssl

from redis import exceptions

from postroad.core.errors import ConfigError, PostroadError, QueueFull, Unavailable
from postroad.core.urls import BrokerURL

CLIENT_ERRORS = (exceptions.RedisError, OSError)

_FORBIDDEN = ("NOPERM", "ACL failure", "The user executing the script", "No permissions")


def cluster_error(url: BrokerURL) -> ConfigError:
    return ConfigError(
        f"{url} is a node of a Cluster, which Postroad does not run on. Use a single server,"
        " with Sentinel if you need failover."
    )


def translate_error(error: Exception, url: BrokerURL, text: str) -> PostroadError:
    """`text` is the error's message, with passwords removed."""
    if isinstance(error, exceptions.AuthenticationError) or "without any password" in text:
        return ConfigError(
            f"{url} refused the login. Check the user and password in the URL, as in"
            f" {url.scheme}://user:password@host. It said: {text}"
        )
    if isinstance(error, exceptions.NoPermissionError) or any(t in text for t in _FORBIDDEN):
        return ConfigError(
            f"{url} does not let this user do its work. Grant it ~postroad:* &postroad:*"
            f" +@all -@dangerous +info. It said: {text}"
        )
    if isinstance(error.__cause__ or error.__context__, ssl.SSLCertVerificationError):
        return ConfigError(
            f"The certificate of {url} is not trusted. Use the host name that it is for, and give"
            f" a private authority as ?ssl_ca_certs=FILE. The check said: {text}"
        )
    if isinstance(error, exceptions.OutOfMemoryError):
        return QueueFull(
            f"{url} has used all of its maxmemory. Let workers drain it, purge a queue, or raise"
            " maxmemory."
        )
    if isinstance(error, exceptions.ResponseError) and (refusal := _config_error(url, text)):
        return refusal
    if isinstance(error, exceptions.NoScriptError):
        return Unavailable(f"{url} has dropped its cached scripts, so they are sent again.")
    if isinstance(error, TimeoutError | exceptions.TimeoutError):
        return Unavailable(f"{url} did not answer in time.")
    return Unavailable(f"{url} is not available: {text}")


def _config_error(url: BrokerURL, text: str) -> ConfigError | None:
    if text.startswith("NEWER "):
        return ConfigError(
            f"The data in {url} has {text.removeprefix('NEWER ')}. Upgrade Postroad."
        )
    if "in cluster mode" in text or "'no-cluster' flag" in text:
        return cluster_error(url)
    if "DB index is out of range" in text:
        return ConfigError(f"{url} names a database that the server lacks. Use a lower number.")
    if "WRONGTYPE" in text:
        return ConfigError(
            f"{url} has a key under postroad: that something else wrote. Delete it, or use another"
            f" database. It said: {text}"
        )
    return None
