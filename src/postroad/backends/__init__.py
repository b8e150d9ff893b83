"""One folder for each broker, which implements the ports. Only the one in use is imported."""

from importlib import import_module

from postroad.core.errors import ConfigError, did_you_mean
from postroad.core.urls import BrokerURL
from postroad.ports.broker import Broker

_BACKENDS = {
    "sqlite": "sqlite",
    "amqp": "rabbitmq",
    "amqps": "rabbitmq",
    "postgresql": "postgres",
    "postgres": "postgres",
    "redis": "redis",
    "rediss": "redis",
    "valkey": "redis",
    "valkeys": "redis",
    "kafka": "kafka",
    "sqs": "sqs",
}
"""The folder for each URL scheme. It is also the name of the extra that installs its client."""


def backend_of(url: BrokerURL) -> str:
    backend = _BACKENDS.get(url.scheme)
    if url.scheme == "sentinel":
        raise ConfigError(
            "sentinel:// does not name the primary."
            " Write redis+sentinel://host:26379,host:26379/name-of-the-primary/0."
        )
    if backend is None:
        raise ConfigError(
            f"{url.scheme}:// is not a broker that Postroad knows. Use one of"
            f" {', '.join(f'{scheme}://' for scheme in _BACKENDS)}."
            + did_you_mean(url.scheme, _BACKENDS)
        )
    return backend


def create_broker(url: BrokerURL) -> Broker:
    """A broker for the URL. It connects on first use."""
    backend = backend_of(url)
    try:
        broker: Broker = import_module(f"{__name__}.{backend}").create(url)
    except ModuleNotFoundError as error:
        if str(error.name).startswith("postroad"):
            raise
        raise ConfigError(
            f"{url.scheme}:// needs the {error.name} package, which is not installed."
            f" Install Postroad with its '{backend}' extra: postroad[{backend}]."
        ) from error
    return broker
