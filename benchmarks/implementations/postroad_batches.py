"""A subscription that inserts a row into PostgreSQL for each event, singly or in batches."""

import os
import sys
import threading
from dataclasses import dataclass

import psycopg

from benchmarks.runner import PAD, SETTINGS, URL
from postroad import App, event

app = App("bench", broker=URL, history=False)
_thread = threading.local()


@event("page.viewed")
@dataclass
class Viewed:
    n: int
    url: str


def _connection():
    if not hasattr(_thread, "db"):
        _thread.db = psycopg.connect(SETTINGS["database"], autocommit=True)
    return _thread.db


def insert_one(view: Viewed) -> None:
    _connection().execute(
        "INSERT INTO views (n, url) VALUES (%s, %s) ON CONFLICT DO NOTHING", [view.n, view.url]
    )


def insert_many(views: list[Viewed]) -> None:
    _connection().execute(
        "INSERT INTO views (n, url) SELECT * FROM unnest(%b::int[], %b::text[])"
        " ON CONFLICT DO NOTHING",
        [[view.n for view in views], [view.url for view in views]],
    )


if size := SETTINGS["batch_size"]:
    app.on(Viewed, batch_size=size)(insert_many)
else:
    app.on(Viewed)(insert_one)


def send_in_bulk(numbers):
    with app.batch():
        for n in numbers:
            app.publish(Viewed(n, PAD))


def drain():
    command = [sys.executable, "-m", "postroad", "worker", f"{__name__}:app", "--burst"]
    os.execv(sys.executable, command)
