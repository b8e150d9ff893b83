"""The checks that `postroad doctor` runs: unsafe settings, and transactions that block vacuum."""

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
