"""Choosing the rows of a queue whose tenants take turns. `shared/turns.py` has the scheme."""

import math
import sqlite3
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from itertools import islice, zip_longest

from msgspec import json

from postroad.backends.shared.records import to_json
from postroad.backends.shared.sql import CLAIM_BYTES, load_statements, take_page, to_envelope
from postroad.backends.shared.turns import FILED_OFFSET
from postroad.core.envelope import Envelope
from postroad.ports.broker import Credit
from postroad.ports.store import Row

SQL = load_statements(__package__, "turns.sql")


class SQLiteTurns:
    """One queue's turns. Its methods run on the database thread."""

    def __init__(self, queue: str, tenant_of: Callable[[Envelope], str]) -> None:
        self._queue = queue
        self._tenant_of = tenant_of

    def next_work(self, db: sqlite3.Connection, credit: Credit | None) -> float:
        """When there is next a row to file, or one to claim with this credit."""
        if credit and self._tenants_between(db, credit, "", None, limit=1):
            return 0
        [(due,)] = db.execute(SQL["next_unfiled"], (self._queue,))
        return math.inf if due is None else float(due)

    def file(self, db: sqlite3.Connection, now: float) -> None:
        """File a page of the rows that have become ready."""
        with closing(db.execute(SQL["unfiled"], (self._queue, now))) as cursor:
            rows = take_page(cursor)
        by_tenant = defaultdict(list)
        for row in rows:
            by_tenant[self._tenant_of(to_envelope(row))].append(row[0])
        for tenant, seqs in by_tenant.items():
            filing = {"tenant": tenant, "seqs": to_json(seqs), "offset": FILED_OFFSET}
            db.execute(SQL["file"], filing)

    def take(self, db: sqlite3.Connection, credit: Credit) -> list[Row]:
        """The rows to claim: the first of each tenant in turn, then the second, and so on."""
        tenants = self._next_tenants(db, credit)
        if not tenants:
            return []
        share = min(math.ceil(credit.count / len(tenants)), credit.per_tenant or credit.count)
        parameters = {"queue": self._queue, "tenants": to_json(tenants), "share": share}
        [(backlogs,)] = db.execute(SQL["first_of_each"], parameters)
        in_turn = (
            (seq, tenant)
            for seqs in zip_longest(*json.decode(backlogs))
            for seq, tenant in zip(seqs, tenants, strict=True)
            if seq is not None
        )
        owners = dict(islice(in_turn, credit.count))
        with closing(db.execute(SQL["rows"], (to_json([*owners]),))) as cursor:
            rows = take_page(cursor, min(credit.bytes, CLAIM_BYTES))
        db.execute(SQL["end_turn"], (self._queue, owners[rows[-1][0]]))
        return rows

    def _next_tenants(self, db: sqlite3.Connection, credit: Credit) -> list[str]:
        (first,) = db.execute(SQL["next_tenant"], (self._queue,)).fetchone() or ("",)
        tenants = self._tenants_between(db, credit, first, None, credit.count)
        return tenants + self._tenants_between(db, credit, "", first, credit.count - len(tenants))

    def _tenants_between(
        self, db: sqlite3.Connection, credit: Credit, first: str, end: str | None, limit: int
    ) -> list[str]:
        parameters = {"queue": self._queue, "first": first, "end": end, "limit": limit}
        [(names,)] = db.execute(SQL["tenants"], parameters | {"skip": to_json(credit.skip_tenants)})
        return json.decode(names, type=list[str])
