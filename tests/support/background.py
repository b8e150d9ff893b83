"""A worker on a thread of the test's own process, so that the test can block on receipts."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.waiting import TIMEOUT, until


@contextmanager
def working(app):
    """Run the app's handlers for as long as the block lasts."""
    started, ended = threading.Event(), threading.Event()

    async def work():
        async with app.running():
            started.set()
            await asyncio.to_thread(ended.wait, 2 * TIMEOUT)

    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(asyncio.run, work())
        try:
            until(lambda: started.is_set() or worker.done())
            if started.is_set():
                yield
        finally:
            ended.set()
        worker.result()


def status_when(receipt, condition):
    """Wait for a status that meets the condition, and return it."""
    return until(lambda: condition(status := receipt.status()) and status)


def ended(receipt):
    return status_when(receipt, lambda status: status.finished_at)


def suspended(receipt):
    """Wait until the workflow's function has run, and is not running now."""
    return status_when(receipt, lambda status: status.attempt and status.state == "waiting")
