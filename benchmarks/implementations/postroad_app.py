"""Postroad on any broker, with default options and no history unless the settings differ."""

import asyncio
import os
import sys
from dataclasses import dataclass
from itertools import cycle

import uvloop

from benchmarks.runner import PAD, SETTINGS, URL, on_handled
from postroad import App, Retry, event

KEYS, SLEEP, GROUPS = SETTINGS.get("keys"), SETTINGS.get("sleep"), SETTINGS.get("groups", 0)
OPTIONS = SETTINGS.get("options", {}) | ({"key": "n"} if KEYS else {})

app = App("bench", broker=URL, store=SETTINGS.get("store"), history=SETTINGS.get("history", False))


@event("thing.counted")
@dataclass
class Counted:
    n: int
    pad: str


async def count_async(n: int, pad: str) -> None:
    if n < 0:
        raise Retry("1h")
    if SLEEP:
        await asyncio.sleep(SLEEP)
    on_handled(n)


def count_sync(n: int, pad: str) -> None:
    on_handled(n)


async def count_event(counted: Counted) -> None:
    on_handled(counted.n)


count = app.task("count", **OPTIONS)(count_sync if SETTINGS.get("sync") else count_async)
for number in range(GROUPS):
    app.on(Counted, group=f"group{number}")(count_event)
for number in range(SETTINGS.get("idle_handlers", 0)):
    app.task(f"idle{number}")(count_async)


def send_singly(numbers):
    task = count.using(delay=SETTINGS.get("delay"))
    if SETTINGS.get("stuck"):
        numbers = (-1 for _ in numbers)
    elif KEYS:
        numbers = (n % KEYS for n in numbers)
    for n in numbers:
        if GROUPS:
            app.publish(Counted(n, PAD))
        else:
            task.enqueue(n, PAD)


def send_singly_async(numbers):
    async def send():
        for n in numbers:
            await count.aenqueue(n, PAD)

    uvloop.run(send())


def send_in_bulk(numbers):
    with app.batch():
        if levels := SETTINGS.get("levels"):
            for n, task in zip(numbers, cycle(count.using(priority=each) for each in levels)):
                task.enqueue(n, PAD)
        else:
            send_singly(numbers)


def drain(module=__name__):
    worker = ["worker", f"{module}:app", f"--processes={SETTINGS.get('processes', 1)}"]
    os.execv(sys.executable, [sys.executable, "-m", "postroad", *worker])
