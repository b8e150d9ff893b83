"""What `doctor` says of a server's settings, and of what holds its vacuum back."""

from postroad.backends.postgres.link import Link
from postroad.backends.shared.sql import load_statements
from postroad.core.text import span
from postroad.ports.broker import Finding

SQL = load_statements(__package__, "checkup.sql")

_LONG_SECONDS = 60
_MANY_TRANSACTIONS = 1_000

_IF_OFF = {
    "fsync": "A power loss can lose accepted messages, or corrupt the database.",
    "full_page_writes": "A power loss can corrupt the database, on most file systems.",
    "autovacuum": "Handled messages are never cleared away, so claims get ever slower.",
}


async def check(link: Link) -> list[Finding]:
    findings = [
        Finding(
            "warning" if name == "full_page_writes" else "problem",
            "unsafe-setting",
            _IF_OFF[name],
            f"{link.url} has {name} = off.",
            f"Set {name} = on.",
        )
        for (name,) in await link.query(SQL["switched_off"], list(_IF_OFF))
    ]
    limits = _LONG_SECONDS, _MANY_TRANSACTIONS
    for pid, user, application, seconds, behind in await link.query(SQL["snapshots"], *limits):
        findings.append(
            Finding(
                "warning",
                "long-transaction",
                "A long transaction keeps vacuum from clearing handled messages, so claims slow.",
                f"Process {pid} on {link.url} (user {user}, application {application!r}) is"
                f" {behind:,} transactions behind"
                + (f", after {span(seconds)}." if seconds else "."),
                f"End it, if need be with SELECT pg_terminate_backend({pid}). Set"
                " idle_in_transaction_session_timeout.",
            )
        )
    return findings
