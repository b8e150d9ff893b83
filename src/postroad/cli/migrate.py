"""Installing PostgreSQL's schema ahead of time, for apps whose role may not."""

from typing import Annotated

import typer

from postroad.backends import backend_of
from postroad.backends.postgres.schema import VERSION, migration_script
from postroad.cli.connecting import connect
from postroad.cli.options import Broker, Store
from postroad.cli.output import say
from postroad.core.errors import ConfigError
from postroad.runtime import io_thread


def migrate(
    sql: Annotated[bool, typer.Option("--sql", help="Print the SQL, and do not connect.")] = False,
    broker: Broker = None,
    store: Store = None,
) -> None:
    """Create or upgrade Postroad's schema in a PostgreSQL database."""
    if sql:
        print(migration_script())
        return
    connections = connect(broker, store)
    places = dict.fromkeys((connections.connection, connections.store_connection))
    databases = [place for place in places if backend_of(place.url) == "postgres"]
    if not databases:
        raise ConfigError(
            f"{connections.store_connection.url} is not PostgreSQL, and nothing else needs a"
            " migration. Pass --broker or --store postgresql://user:password@host/database."
        )
    for database in databases:
        io_thread.run(database.broker.inspector.catalog())  # A connection migrates at first use.
        say(f"{database.url} is at schema version {VERSION}.")
