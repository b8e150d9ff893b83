"""Fakes of the shop's printer, card network, courier, mail server, analytics and database.

Each worker process logs what its handlers did to a file, which the demo checks at the end.
"""

import asyncio
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal

import msgspec

FOLDER_VARIABLE = "POSTROAD_DEMO_FOLDER"
SLOW_ADDRESS = "2 Slow Lane"
SOLD_OUT_ORDER = 0


class Effect(msgspec.Struct):
    """One thing that a handler did. `kind` is "label", "mail", "bounce" or "sale"."""

    kind: str
    order_id: int
    detail: str | int | None
    pid: int
    at: float


def print_label(order_id: int, address: str) -> None:
    # Without the task's key, a later address would overtake the slow one.
    time.sleep(1.5 if address == SLOW_ADDRESS else 0.12)
    _record("label", order_id, address)


def call_card_network(amount: int, idempotency_key: str) -> None:
    time.sleep(0.15)


def call_courier(order_id: int) -> bool:
    time.sleep(0.15)
    return has_courier(order_id)


def has_courier(order_id: int) -> bool:
    return order_id % 20 != 0


def check_stock(order_id: int) -> None:
    if order_id == SOLD_OUT_ORDER:
        raise LookupError("sold out")


def database_path() -> Path:
    return _folder() / "shop.db"


@contextmanager
def database() -> Iterator[sqlite3.Connection]:
    """The shop's own database. It commits when the block ends, or rolls back if that raises."""
    with closing(sqlite3.connect(database_path(), timeout=20)) as db, db:
        yield db


def create_tables() -> None:
    with database() as db:
        db.execute("PRAGMA journal_mode = WAL")
        for table in ("orders", "charges", "refunds"):
            db.execute(f"CREATE TABLE {table} (order_id INTEGER, amount INTEGER)")


def rows(table: Literal["orders", "charges", "refunds"]) -> list[tuple[int, int]]:
    with database() as db:
        return db.execute(f"SELECT order_id, amount FROM {table}").fetchall()


async def send_mail(order_id: int) -> None:
    await asyncio.sleep(0.05)
    if _outage_marker().exists():
        _record("bounce", order_id)
        raise ConnectionError("the mail server is down")
    _record("mail", order_id)


def count(order_id: int, amount: int) -> None:
    _record("sale", order_id, amount)


def set_mail_server(*, up: bool) -> None:
    if up:
        _outage_marker().unlink(missing_ok=True)
    else:
        _outage_marker().touch()


def effects() -> list[Effect]:
    """Return what all the processes have logged, oldest first. A half-written line is ignored."""
    texts = (path.read_bytes() for path in _folder().glob("*.jsonl"))
    lines = (line for text in texts for line in text.split(b"\n")[:-1])
    return sorted((msgspec.json.decode(line, type=Effect) for line in lines), key=lambda d: d.at)


def _record(kind: str, order_id: int, detail: str | int | None = None) -> None:
    effect = Effect(kind, order_id, detail, os.getpid(), time.time())
    with (_folder() / f"{effect.pid}.jsonl").open("ab") as file:
        file.write(msgspec.json.encode(effect) + b"\n")


def _outage_marker() -> Path:
    return _folder() / "mail-is-down"


def _folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])
