"""The PostgreSQL backend. Each message is a row, and workers lease the rows.

Every write is one call of a function that is defined in sql/schema.
"""

from postroad.core.urls import BrokerURL
from postroad.ports.broker import Broker


def create(url: BrokerURL) -> Broker:
    # Imported here, so that `batch` and `schema` can be imported without psycopg.
    from postroad.backends.postgres.broker import PostgresBroker

    return PostgresBroker(url)
