"""Checks that keep a read from creating a SQLite file, whose path may be mistyped."""

from postroad.client.connections import BrokerConnection, Connections
from postroad.core.errors import MissingDatabase
from postroad.core.specs import Catalog


async def exists(connection: BrokerConnection) -> bool:
    """Whether the database can be read without creating it."""
    try:
        await connection.broker.inspector.require_existing()
    except MissingDatabase:
        return False
    return True


async def store_exists(connections: Connections) -> bool:
    return connections.store is not None and await exists(connections.store_connection)


async def require_existing_store(connections: Connections) -> None:
    """Raise `MissingDatabase` if reading the store would create it."""
    await connections.store_connection.broker.inspector.require_existing()


async def read_catalog(connection: BrokerConnection) -> Catalog:
    """The broker's queues and events. A database that does not exist yet has none."""
    if not await exists(connection):
        return Catalog({}, {})
    return await connection.broker.inspector.catalog()
