"""The checks that `postroad doctor` runs: unsafe settings, standbys, and long transactions."""

from postroad.backends.postgres.connection import PostgresConnection
from postroad.backends.shared.sql import load_statements
from postroad.core.text import span
from postroad.ports.broker import Finding

SQL = load_statements(__package__, "health.sql")

_LONG_SECONDS = 60
_MANY_TRANSACTIONS = 1_000

_RISK_IF_OFF = {
    "fsync": "A power loss can lose accepted messages, or corrupt the database.",
    "full_page_writes": "A power loss can corrupt the database, on most file systems.",
    "autovacuum": "Handled messages are never cleared away, so claims get ever slower.",
}


async def check_health(connection: PostgresConnection) -> list[Finding]:
    findings = [
        Finding(
            "warning" if name == "full_page_writes" else "problem",
            "unsafe-setting",
            _RISK_IF_OFF[name],
            f"{connection.url} has {name} = off.",
            f"Set {name} = on.",
        )
        for (name,) in await connection.query(SQL["disabled_settings"], list(_RISK_IF_OFF))
    ]
    findings += await _check_replication(connection)
    limits = _LONG_SECONDS, _MANY_TRANSACTIONS
    for pid, user, application, seconds, behind in await connection.query(
        SQL["long_transactions"], *limits
    ):
        findings.append(
            Finding(
                "warning",
                "long-transaction",
                "A long transaction keeps vacuum from clearing handled messages, so claims slow.",
                f"Process {pid} on {connection.url} (user {user}, application {application!r}) is"
                f" {behind:,} transactions behind"
                + (f", after {span(seconds)}." if seconds else "."),
                f"End it, if need be with SELECT pg_terminate_backend({pid}). Set"
                " idle_in_transaction_session_timeout.",
            )
        )
    return findings


async def _check_replication(connection: PostgresConnection) -> list[Finding]:
    ((names, commit, replicas, standbys),) = await connection.query(SQL["replication"])
    url = connection.url
    if names and commit == "local":
        finding = Finding(
            "problem",
            "unsafe-setting",
            "Sends do not wait for the synchronous standby, so a failover can lose them.",
            f"{url} has synchronous_commit = local.",
            "Set synchronous_commit = on for Postroad's role.",
        )
    elif names and not replicas:
        finding = Finding(
            "problem",
            "no-standby",
            "Every write waits for a synchronous standby, so sends and workers have stopped.",
            f"{url} has synchronous_standby_names = {names!r}, and no standby is connected.",
            "Start the standby. After a failover, give the new primary one, or clear the setting.",
        )
    elif standbys and not names:
        finding = Finding(
            "warning",
            "unsafe-setting",
            "Replication is asynchronous, so a failover can lose accepted messages.",
            f"{url} has a standby, and synchronous_standby_names is empty.",
            "If the standby may be promoted, name it in synchronous_standby_names.",
        )
    else:
        return []
    return [finding]
