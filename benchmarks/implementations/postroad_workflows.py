"""Postroad's results and workflows, with default options and no history."""

import os
import sys

from benchmarks.runner import PAD, SETTINGS, URL, on_handled
from postroad import App, results, sleep

app = App("bench", broker=URL, store=SETTINGS["store"], history=False)


@app.task("count", keep_result=True)
async def count(n: int, pad: str) -> int:
    on_handled(n)
    return n


@app.task("increment", keep_result=True)
async def increment(n: int) -> int:
    return n + 1


@app.workflow("parallel")
def parallel(steps: int) -> int:
    return len(results([increment.enqueue(n) for n in range(steps)]))


@app.workflow("serial")
def serial(steps: int) -> int:
    n = 0
    for _ in range(steps):
        n = increment.enqueue(n).result()
    return n


@app.workflow("sleeper")
def sleeper(n: int, pad: str) -> None:
    on_handled(n)
    sleep("1d")


def send_in_bulk(numbers):
    task = sleeper if SETTINGS.get("sleeping") else count
    with app.batch():
        for n in numbers:
            task.enqueue(n, PAD)


def round_trip():
    assert increment.enqueue(1).result() == 2


def fan_out(steps):
    assert parallel.enqueue(steps).result() == steps


def chains(total, steps):
    assert results([serial.enqueue(steps) for _ in range(total)]) == [steps] * total


def idle_chain(steps):
    assert serial.enqueue(steps).result() == steps


def drain():
    os.execv(sys.executable, [sys.executable, "-m", "postroad", "worker", f"{__name__}:app"])
