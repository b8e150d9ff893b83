"""SIGKILL at an exact point between two writes to the store or the broker.

A test arms points with `site.crash_at(...)`. The first process to reach an armed point disarms it
and kills itself.
"""

import asyncio
import os
import signal

import msgspec

from postroad.core.results.record import RUN_HEADER, Result, is_step_id

POINTS = {
    f"{when} {what}"
    for when in ("before", "after")
    for what in ("a step is sent", "a workflow is woken", "an end is stored", "a record is stored")
}

_LAST_MOMENT = 0.3
"""The write hangs for this long first, so that code which fails to wait for it gets to go on."""


def install(app, folder):
    """Call this in the process that is to crash."""
    connections = app._registry.connections()
    _wrap(type(connections.connection.broker), "send", _meanings_of_message, folder)
    _wrap(type(connections.store.records), "write", _meanings_of_write, folder)


def _meanings_of_message(message):
    if RUN_HEADER in (message.envelope.headers or {}):
        yield "a workflow is woken"
    elif is_step_id(message.envelope.id):
        yield "a step is sent"


def _meanings_of_write(write):
    yield "a record is stored"
    if write.record and msgspec.json.decode(write.record.value, type=Result).has_ended:
        yield "an end is stored"


def _wrap(cls, method, meanings_of, folder):
    original = getattr(cls, method)

    async def crash_if_armed(when, items):
        for meaning in {meaning for item in items for meaning in meanings_of(item)}:
            try:
                (folder / f"crash {when} {meaning}").unlink()
            except FileNotFoundError:
                continue
            if when == "before":
                await asyncio.sleep(_LAST_MOMENT)
            os.kill(os.getpid(), signal.SIGKILL)

    async def wrapped(self, items):
        await crash_if_armed("before", items)
        refused = await original(self, items)
        if not refused:
            await crash_if_armed("after", items)
        return refused

    setattr(cls, method, wrapped)
