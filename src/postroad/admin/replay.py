"""Replay: appends a period of the event log to a subscription's queue."""

import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass

import msgspec

from postroad.admin.queues import Progress
from postroad.client.connections import Connections
from postroad.core.blob_refs import PREFIX, digest_of_fields
from postroad.core.envelope import Envelope, Outgoing, expires_at, new_id
from postroad.core.errors import ConfigError, Unavailable
from postroad.core.fields import split_fields
from postroad.core.handler import once_name
from postroad.core.log import log
from postroad.core.specs import QueueSpec, SkipRules
from postroad.ports.store import SKIP_RULES, LockResult, Store
from postroad.runtime.threads import run_blocking


@dataclass
class ReplayTally:
    """Counts the events of a period, and those among them for which no handler will run."""

    count: int = 0
    duplicates: int = 0
    expired: int = 0
    first_at: float = math.inf
    last_at: float = 0

    @property
    def warning(self) -> str:
        reasons = {
            "has `once`, and has handled them before": self.duplicates,
            "has `expires`, and they are too old": self.expired,
        }
        return " ".join(
            f"No handler will run for {count:,} of the {self.count:,}: the subscription {reason}."
            for reason, count in reasons.items()
            if count
        )


async def preview_replay(
    connections: Connections, queue: QueueSpec, since: float, until: float
) -> ReplayTally:
    """Count what `replay_events` would send."""
    tally = ReplayTally()
    async for _ in _read_period(connections, queue, since, until, tally):
        pass
    return tally


async def replay_events(
    connections: Connections,
    queue: QueueSpec,
    since: float,
    until: float,
    progress: Progress,
    tally: ReplayTally | None = None,
) -> int:
    """Replay the events from `since` up to but not including `until`, and return their number.

    Events that the subscription will skip are counted in `tally`, and logged as a warning.
    """
    broker, tally = connections.connection.broker, tally or ReplayTally()
    async with aclosing(_read_period(connections, queue, since, until, tally)) as pages:
        async for page in pages:
            for body in (envelope.body for envelope in page if envelope.body.startswith(PREFIX)):
                await _keep_blob(connections, body, queue)
            refused = await broker.send([Outgoing(queue, envelope) for envelope in page])
            for error in refused.values():
                raise error
            progress(len(page))
    if tally.warning:
        log.warning("Replaying into %s. %s", queue.name, tally.warning)
    return tally.count


async def _read_period(
    connections: Connections, queue: QueueSpec, since: float, until: float, tally: ReplayTally
) -> AsyncGenerator[list[Envelope], None]:
    if not queue.events:
        raise ConfigError(
            f"{queue.name} is a task's queue, and only events are logged. Name a subscription's"
            " queue, or use `postroad dead redrive` for tasks that failed."
        )
    connections.require_log("Replay")
    store, inspector = connections.store, connections.connection.broker.inspector
    rules = await _skip_rules(store, queue) if store else SkipRules()
    async with aclosing(inspector.read_log(queue, since, until)) as pages:
        async for page in pages:
            now, times = time.time(), [each.published_at for each in page]
            fresh = [each for each in page if expires_at(each, rules.expires) > now]
            tally.count += len(page)
            tally.expired += len(page) - len(fresh)
            tally.first_at = min([tally.first_at, *times])
            tally.last_at = max([tally.last_at, *times])
            if store and fresh and rules.once is not None:
                names = [_once_name(queue, rules.once, each) for each in fresh]
                with suppress(Unavailable):  # The replay itself needs no store.
                    tally.duplicates += await _count_done(store, names)
            yield page


async def _skip_rules(store: Store, queue: QueueSpec) -> SkipRules:
    with suppress(Unavailable):
        if mark := (await store.marks(SKIP_RULES)).values.get(queue.name):
            return msgspec.json.decode(mark, type=SkipRules)
    return SkipRules()


def _once_name(queue: QueueSpec, fields: dict[str, str], envelope: Envelope) -> str:
    name = envelope.name or queue.events[0].name
    field = fields.get(name)
    value = field and digest_of_fields(envelope.body, split_fields(field))
    return once_name(queue.name, envelope.id, name, field, value)


async def _count_done(store: Store, names: list[str]) -> int:
    """How many of these `once` records are done.

    The store reveals that only in its answer to `lock`. A lease of 0 holds up no worker.
    """
    owner, leases = new_id(), dict.fromkeys(names, 0.0)
    results = dict(zip(leases, await store.lock(owner, leases), strict=True))
    if ours := [name for name, result in results.items() if result is LockResult.OURS]:
        await store.unlock(owner, dict.fromkeys(ours))
    return sum(results[name] is LockResult.DONE for name in names)


async def _keep_blob(connections: Connections, reference: bytes, queue: QueueSpec) -> None:
    """Mark a blob as not handled by this queue, so that it is not deleted before the replay."""
    if connections.blobs is None:
        raise ConfigError(
            "The log holds events whose bodies are blobs, which must be kept until they have been"
            " handled again. Set POSTROAD_BLOBS as for the workers, and replay again."
        )
    await run_blocking(connections.blobs.forget_handled, reference, queue.name)
