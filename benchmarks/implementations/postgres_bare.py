"""A bare psycopg loop in batches of 500. It polls every 10 ms."""

import json
import time

import psycopg

from benchmarks.runner import PAD, URL, on_handled

BATCH = 500
CLAIM = """UPDATE jobs SET taken = true WHERE id = ANY(ARRAY(
    SELECT id FROM jobs WHERE NOT taken ORDER BY id LIMIT %s FOR UPDATE SKIP LOCKED
)) RETURNING id, body"""

db = psycopg.connect(URL, autocommit=True)
db.execute("""SET enable_seqscan = off;
CREATE TABLE IF NOT EXISTS jobs (id bigserial PRIMARY KEY, taken bool DEFAULT false, body text)""")


def body(n):
    return json.dumps({"n": n, "pad": PAD})


def send_singly(numbers):
    for n in numbers:
        db.execute("INSERT INTO jobs (body) VALUES (%s)", [body(n)])


def send_in_bulk(numbers):
    for start in range(0, len(numbers), BATCH):
        with db.cursor().copy("COPY jobs (body) FROM STDIN") as copy:
            for n in numbers[start : start + BATCH]:
                copy.write_row([body(n)])


def drain():
    rows = []
    while True:
        with db.transaction():
            db.execute("DELETE FROM jobs WHERE id = ANY(%b::bigint[])", [[row[0] for row in rows]])
            rows = db.execute(CLAIM, [BATCH]).fetchall()
        for _, text in rows:
            on_handled(json.loads(text)["n"])
        if not rows:
            time.sleep(0.01)
