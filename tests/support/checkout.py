"""An app of orders, charges and receipts, whose processes a test kills. As a script, a sender."""

import json
import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from postroad import App, current, event
from tests.support import ledger, short_waits

ORDERS = 2_000

config = json.loads(os.environ["SCENARIO"])
folder, database = Path(config["folder"]), config["store"] or config["url"]
app = App("checkout", broker=config["url"], store=config["store"])
options = {"lease": 2, "min_backoff": 0.1, "max_backoff": 1, "attempts": None, "partitions": 4}


@event("order.placed", key="n", partitions=4)
@dataclass
class Placed:
    n: int


@event("order.charged")
@dataclass
class Charged:
    n: int


@app.on(Placed, once="n", concurrency=4, **options)
def charge(order):
    with ledger.connect(database) as db, app.transaction(db):
        ledger.add(db, order.n, "charges")
        app.publish(Charged(order.n))


@app.on(Charged, **options)
async def send_receipt(order):
    with (folder / "receipts").open("ab", buffering=0) as receipts:
        receipts.write(f"{order.n} {current().id}\n".encode())


class SoldOut(Exception):
    pass


def send(progress):
    """Every eleventh order rolls back. The size of the file is how far this sender has come."""
    with ledger.connect(database) as db, progress.open("ab", buffering=0) as done:
        for n in range(progress.stat().st_size, ORDERS * 11 // 10):
            while (folder / "allowed").stat().st_size <= n:  # So that it cannot outrun the kills.
                time.sleep(0.02)
            with suppress(SoldOut):
                try:
                    with app.transaction(db):
                        ledger.add(db, n, "orders")
                        app.publish(Placed(n))
                    if n % 11 == 0:
                        raise SoldOut
                    db.commit()
                finally:
                    db.rollback()
            done.write(b".")
            time.sleep(0.002)


if __name__ == "__main__":
    send(folder / f"progress-{sys.argv[1]}")
else:
    short_waits.shorten("LEADER_LEASE")
