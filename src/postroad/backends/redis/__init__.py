"""Redis and Valkey: queues as streams with consumer groups, changed only by Lua scripts."""

from postroad.backends.redis.broker import RedisBroker
from postroad.backends.redis.server import Server
from postroad.core.urls import BrokerURL
from postroad.ports.broker import Broker


def create(url: BrokerURL) -> Broker:
    return RedisBroker(Server(url))
