"""Queues as leased rows in PostgreSQL. Each operation is one call of a function in sql/schema."""

from postroad.core.urls import BrokerURL
from postroad.ports.broker import Broker


def create(url: BrokerURL) -> Broker:
    # Not at the top: `batch` and `schema` serve those who have another driver, or none.
    from postroad.backends.postgres.broker import PostgresBroker

    return PostgresBroker(url)
