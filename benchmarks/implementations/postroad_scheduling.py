"""A debounced task and a task with stored schedules. Each call adds a line to a file."""

import os
import sys
import time
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from benchmarks.runner import PAD, SETTINGS, URL
from postroad import App
from postroad.client import schedules
from postroad.client.records import pages
from postroad.runtime import io_thread

app = App("bench", broker=URL, store=SETTINGS["store"], history=False)


def _note(n):
    with Path(SETTINGS["calls"]).open("a") as calls:
        calls.write(f"{n} {time.time()}\n")


@app.task("index", key="key", debounce="1s")
async def index(n: int, key: int, pad: str) -> None:
    _note(n)


@app.task("report")
async def report(n: int) -> None:
    _note(n)


def _save_schedules(numbers, **timing):
    """Stores what `save` would, but with a commit for each page instead of each schedule."""
    store = app._registry.producer().schedules
    for page in pages(numbers):
        described = [report.schedule(str(n), **timing)._describe((n,), {}) for n in page]
        changes = [
            (schedules.record_name("bench.report", each.name), partial(schedules.save, each))
            for each in described
        ]
        io_thread.run(store.update(changes))


def send_in_bulk(numbers):
    if "keys" in SETTINGS:
        with app.batch():
            for n in numbers:
                index.enqueue(n, n % SETTINGS["keys"], PAD)
    elif "due_at" in SETTINGS:
        due_at = datetime.fromtimestamp(SETTINGS["due_at"], UTC)
        _save_schedules(numbers, cron=f"{due_at:%S %M %H} * * *")
    else:
        _save_schedules(numbers, every="30d")


def drain():
    command = [sys.executable, "-m", "postroad", "worker", f"{__name__}:app"]
    os.execv(sys.executable, command + SETTINGS.get("flags", []))
