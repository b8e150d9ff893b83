"""Postroad with one task type for each message."""

import os
import sys

from benchmarks.runner import COUNT, URL, on_handled
from postroad import App

app = App("bench", broker=URL, history=False, send_timeout=240)


async def count(n: int) -> None:
    on_handled(n)


tasks = [app.task(f"count{number}")(count) for number in range(COUNT)]


def send_in_bulk(numbers):
    with app.batch():  # RabbitMQ would otherwise wait a second for each new queue.
        for n in numbers:
            tasks[n].enqueue(n)


def drain():
    os.execv(sys.executable, [sys.executable, "-m", "postroad", "worker", f"{__name__}:app"])
