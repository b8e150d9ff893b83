"""A bare sqlite3 loop in batches of 500. It polls every 10 ms."""

import json
import sqlite3
import time

from benchmarks.runner import PAD, URL, on_handled

BATCH = 500
CLAIM = """UPDATE jobs SET taken = 1
WHERE id IN (SELECT id FROM jobs WHERE NOT taken ORDER BY id LIMIT ?) RETURNING id, body"""

db = sqlite3.connect(URL.removeprefix("sqlite:///"))
db.executescript("""PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS jobs (id INTEGER PRIMARY KEY, taken DEFAULT 0, body)""")


def insert(numbers):
    with db:
        rows = ([json.dumps({"n": n, "pad": PAD})] for n in numbers)
        db.executemany("INSERT INTO jobs (body) VALUES (?)", rows)


def send_singly(numbers):
    for n in numbers:
        insert([n])


def send_in_bulk(numbers):
    for start in range(0, len(numbers), BATCH):
        insert(numbers[start : start + BATCH])


def drain():
    rows = []
    while True:
        with db:
            db.executemany("DELETE FROM jobs WHERE id = ?", (row[:1] for row in rows))
            rows = db.execute(CLAIM, [BATCH]).fetchall()
        for _, body in rows:
            on_handled(json.loads(body)["n"])
        if not rows:
            time.sleep(0.01)
