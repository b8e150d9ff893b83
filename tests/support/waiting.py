"""Waiting for a condition, with a deadline."""

import asyncio
import time

TIMEOUT = 90
"""Seconds. It is generous, since a deadline only matters when a test is about to fail."""

SHORT_LEASE = 4
"""Seconds, for a lease that a test waits out, but that a live worker must not lose.

Renewal starts with two thirds of a lease left, so this one outlasts a stall of two seconds.
"""

_POLL_INTERVAL = 0.02


def until(condition, timeout=TIMEOUT):
    """Call `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout
    while True:
        cpu_before = time.thread_time()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        # A costly condition is checked less often, which leaves the CPU to what it waits for.
        time.sleep(max(_POLL_INTERVAL, 3 * (time.thread_time() - cpu_before)))


async def auntil(condition, timeout=TIMEOUT):
    return await asyncio.to_thread(until, condition, timeout)
