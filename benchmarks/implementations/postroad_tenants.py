"""A task with tenants. Tenant 0 has the backlog, and the benchmark times the others."""

import asyncio
import os
import sys

from benchmarks.runner import PAD, SETTINGS, URL, on_handled
from postroad import App

app = App("bench", broker=URL, store=SETTINGS["store"], history=False)


@app.task("count", **SETTINGS["options"])
async def count(n: int, customer: int, pad: str) -> None:
    if customer:
        on_handled(n)
    elif SETTINGS.get("backlog_hangs"):
        await asyncio.Event().wait()


def send_singly(numbers):
    for customer, n in enumerate(numbers, 1):
        count.enqueue(n, customer, PAD)


def send_in_bulk(numbers):
    """If each tenant's messages are sent together, turns are far from the order of storage."""
    tenants = SETTINGS.get("tenants", 0)
    with app.batch():
        for n in numbers:
            place = n * tenants // len(numbers) if SETTINGS.get("together") else n
            count.enqueue(n, tenants and 1 + place % tenants, PAD)


def drain():
    command = [sys.executable, "-m", "postroad", "worker", f"{__name__}:app", "--grace=0.1"]
    os.execv(sys.executable, command)
