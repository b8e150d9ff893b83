"""The embedded default: queues as leased rows in one SQLite file."""

from postroad.backends.sqlite.broker import SQLiteBroker
from postroad.core.urls import BrokerURL
from postroad.ports.broker import Broker


def create(url: BrokerURL) -> Broker:
    return SQLiteBroker(url.path)
