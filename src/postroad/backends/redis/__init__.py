"""The Redis and Valkey backend. Queues are streams, and only Lua scripts change them.

lua/lib/queue.lua describes a queue's keys, and lua/lib/claims.lua describes how workers hold
messages.
"""

from postroad.backends.redis.broker import RedisBroker
from postroad.backends.redis.server import RedisServer
from postroad.core.urls import BrokerURL
from postroad.ports.broker import Broker


def create(url: BrokerURL) -> Broker:
    return RedisBroker(RedisServer(url))
