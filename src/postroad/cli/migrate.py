"""`postroad migrate`: installs PostgreSQL's schema for apps whose role may not create it."""

from postroad.backends import backend_of
from postroad.backends.postgres.schema import VERSION, migration_script
from postroad.cli.options import (
    URLs,
    flag,
)
from postroad.cli.output import print_stdout
from postroad.client.connections import Connections
from postroad.core.errors import ConfigError
from postroad.runtime import io_thread


def migrate(sql: bool = flag("--sql", "Print the SQL, and do not connect."), *, urls: URLs) -> None:
    """Create or upgrade Postroad's schema in a PostgreSQL database."""
    if sql:
        print(migration_script())
        return
    connections = Connections(urls)
    both = dict.fromkeys((connections.connection, connections.store_connection))
    databases = [each for each in both if backend_of(each.url) == "postgres"]
    if not databases:
        raise ConfigError(
            f"{connections.store_connection.url} is not PostgreSQL, and nothing else needs a"
            " migration. Pass --broker or --store postgresql://user:password@host/database."
        )
    for database in databases:
        io_thread.run(database.broker.inspector.catalog())  # A connection migrates at first use.
        print_stdout(f"{database.url} is at schema version {VERSION}.")
