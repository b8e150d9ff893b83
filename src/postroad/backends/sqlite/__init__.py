"""The default backend. Each message is a row in one SQLite file, and workers lease the rows."""

from postroad.backends.sqlite.broker import SQLiteBroker
from postroad.core.urls import BrokerURL
from postroad.ports.broker import Broker


def create(url: BrokerURL) -> Broker:
    return SQLiteBroker(url.path)
